"""Steps aside for `torch.compile`, which would trace the capture's own code and so compile something else."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, wraps
from types import FrameType
from typing import Any

import torch

from opscope.hooks.import_watch import when_imported
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.recorder import own_recorder

_UNSEEN = "ops inside torch.compile are not seen", "Set TORCH_COMPILE_DISABLE=1 to run them eagerly"
_DYNAMO = "torch._dynamo.eval_frame"


class _Region(threading.local):
    frame: FrameType | None = None
    """Dynamo's wrapper, which switches the compiler on as it starts and off as it ends."""

    def __init__(self) -> None:
        self.suspension = ExitStack()


_region = _Region()


@contextmanager
def step_aside() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(when_imported(_DYNAMO, lambda: stack.enter_context(_patch())))
        stack.enter_context(_EXPORT)
        yield


def _exporting(export: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(export)
    def export_unseen(*args: Any, **kwargs: Any) -> Any:
        recorder = own_recorder()
        with recorder.suspended("ops inside torch.export are not seen") if recorder else nullcontext():
            return export(*args, **kwargs)

    return export_unseen


_EXPORT = Patch(torch.export, "export", _exporting)


@cache
def _patch() -> Patch:
    return Patch(sys.modules[_DYNAMO], "_maybe_set_eval_frame", _suspending)


def _suspending(set_compiler: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def switch(compiler: Any) -> Any:
        if _region.frame is not None:
            if _region.frame is sys._getframe(1):
                _region.frame = None
                _region.suspension.close()
        elif compiler is not None and (recorder := own_recorder()):
            _region.frame = sys._getframe(1)
            _region.suspension.enter_context(recorder.suspended(*_UNSEEN))
        return set_compiler(compiler)

    return switch
