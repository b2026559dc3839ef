"""Records collectives where they reach PyTorch's dispatcher.

DistributedDataParallel starts its own from C++, which no function mode sees.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opscope.hooks.adapters.torch.capture import python_groups, redistribution
from opscope.hooks.adapters.torch.capture.collective_call import Collective, run_recorded
from opscope.hooks.adapters.torch.distributed import ADAPTER as DISTRIBUTED
from opscope.hooks.frameworks.distributed import Membership
from opscope.hooks.recording.recorder import Recorder

_NAMES = {
    "_allgather_base_": "all_gather_into_tensor",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
    "allgather_": "all_gather",
    "allgather_coalesced_": "all_gather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor",
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce_coalesced",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
    "broadcast_": "broadcast",
    "gather_": "gather",
    "recv_": "irecv",
    "recv_any_source_": "irecv",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor",
    "scatter_": "scatter",
    "send": "send",
}
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_SPLITS = ("input_split_sizes", "output_split_sizes")
_KEY = torch._C.DispatchKey.BackendSelect

_lock = threading.Lock()
_watchers: set[Recorder] = set()
_libraries: list[torch.library.Library] = []


@contextmanager
def watch(recorder: Recorder) -> Iterator[None]:
    if not torch.distributed.is_available():
        yield
        return

    def joined(membership: Membership) -> None:
        _register()
        recorder.joined(membership.rank, membership.world_size)

    _watchers.add(recorder)
    try:
        with DISTRIBUTED.watch_groups(joined), python_groups.watch(recorder), redistribution.watch(recorder):
            yield
    finally:
        with _lock:
            _watchers.discard(recorder)
            while _libraries and not _watchers:
                _libraries.pop()._destroy()


def _register() -> None:
    with _lock:
        if _libraries or not torch.distributed.is_initialized():
            return
        _libraries.append(torch.library.Library("c10d", "IMPL"))
        for name, public_name in _NAMES.items():
            if packet := getattr(torch.ops.c10d, name, None):
                _libraries[0].impl(name, _kernel(packet.default, public_name), _KEY.name, with_keyset=True)


def _kernel(overload: Any, name: str) -> Callable[..., Any]:
    parameters = [parameter.name for parameter in overload._schema.arguments]

    def collective(args: tuple[Any, ...]) -> Collective:
        given = dict(zip(parameters, args, strict=False))
        settings = {key: given[key] for key in ("root_rank", "src", "dst") if key in given}
        if hasattr(given.get("reduce_op"), "op"):  # PyTorch 2.6 does not say which reduction it is.
            settings["op"] = _REDUCTIONS[given["reduce_op"].op()]
        splits = {key: given[key] for key in _SPLITS if key in given}
        group = torch.distributed.ProcessGroup.unbox(given["process_group"])
        tensors = args[: parameters.index("process_group")]
        return Collective(name, tensors, group, settings, splits, given.get("async_op", True))

    def kernel(keys: Any, *args: Any) -> Any:
        return run_recorded(lambda: collective(args), lambda: overload.redispatch(keys.remove(_KEY), *args))

    return kernel
