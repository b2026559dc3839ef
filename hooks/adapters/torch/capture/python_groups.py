"""Finds the collectives of a back end that subclasses `ProcessGroup`. They never reach the dispatcher."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from opscope.hooks.adapters.torch.capture.collective_call import Collective, run_recorded
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.recorder import Recorder

_IN_PLACE = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce_coalesced",
    "broadcast": "broadcast",
    "recv": "irecv",
    "reduce": "reduce",
    "send": "send",
}
_OUT_OF_PLACE = {
    "_allgather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "all_gather_single_coalesced": "all_gather_into_tensor",
    "all_to_all_single": "all_to_all_single",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather_coalesced",
    "allgather_into_tensor_coalesced": "all_gather_into_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "gather": "gather",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_tensor",
    "scatter": "scatter",
}
_NAMES = _IN_PLACE | _OUT_OF_PLACE
_COMPILED = (
    "the collectives of {} are not seen, because it is a compiled subclass of ProcessGroup",
    "Derive the back end from c10d::Backend, whose calls go through the dispatcher",
)


@contextmanager
def watch(recorder: Recorder) -> Iterator[None]:
    c10d: Any = torch.distributed.distributed_c10d
    known = {c10d.ProcessGroup}

    def find_groups() -> None:
        for kind in set(map(type, c10d._world.pg_map)) - known:
            known.add(kind)
            methods = [name for name in _NAMES if inspect.isfunction(getattr(kind, name, None))]
            for method in methods:
                stack.enter_context(_patch_of(kind, method))
            if not methods:
                recorder.unseen(_COMPILED[0].format(kind.__name__), _COMPILED[1])

    def finding(make: Callable[..., Any]) -> Callable[..., Any]:
        def make_group(*args: Any, **kwargs: Any) -> Any:
            made = make(*args, **kwargs)
            find_groups()
            return made

        return make_group

    with ExitStack() as stack, Patch(c10d, "_new_process_group_helper", finding):
        find_groups()
        yield


@functools.lru_cache(maxsize=256)
def _patch_of(kind: type, method: str) -> Patch:
    """One for all recorders, or a capture inside another would record each call twice."""

    def recording(run: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            describe = functools.partial(_collective, group, method, (*args, *kwargs.values()))
            return run_recorded(describe, functools.partial(run, group, *args, **kwargs))

        return call

    return Patch(kind, method, recording)


def _collective(group: Any, method: str, args: tuple[Any, ...]) -> Collective:
    name, options, settings = _NAMES[method], args[-1], dict[str, Any]()
    if hasattr(options, "rootRank"):
        settings["root_rank"] = options.rootRank
    if "reduce" in name:
        settings["op"] = options.reduceOp.op.name.lower() if hasattr(options, "reduceOp") else "sum"
    sizes = args[2:4] if name == "all_to_all_single" else ()
    splits = dict(zip(("output_split_sizes", "input_split_sizes"), sizes, strict=False))
    tensors = args[: 1 if method in _IN_PLACE else 2]
    return Collective(name, tensors, group, settings, splits, getattr(options, "asyncOp", True))
