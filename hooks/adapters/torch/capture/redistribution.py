"""Tells an audit how an op on DTensors redistributes its operands before it runs on their shards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opscope.hooks.adapters.torch.capture.distributed_tensors import sharding_of
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.import_watch import when_imported
from opscope.hooks.recording.patch import AttributePatch, PatchSet
from opscope.hooks.recording.recorder import Interceptor, Recorder, running_recorder

_DISPATCH = "torch.distributed.tensor._dispatch"


@contextmanager
def watch(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        if recorder.rank_watch:
            stack.callback(when_imported(_DISPATCH, lambda: stack.enter_context(_PATCH)))
        yield


def _telling(redistribute: Callable[..., Any]) -> Callable[..., Any]:
    def tell(local: Any, current: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        result = redistribute(local, current, target, *args, **kwargs)
        if (recorder := running_recorder()) and recorder.recording and recorder.rank_watch:
            before, after = (
                sharding_of(current.shape, current.mesh, s.placements) for s in (current, target)
            )
            reader = adapter("torch", Interceptor).reader
            recorder.rank_watch.redistributed(reader, (local, before), (result, after))
        return result

    return tell


_PATCH = PatchSet(lambda: [AttributePatch(sys.modules[_DISPATCH], "redistribute_local_tensor", _telling)])
