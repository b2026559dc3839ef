"""Records collectives where they reach PyTorch's dispatcher.

DistributedDataParallel starts its own from C++, which no function mode sees. Each is waited for, so that its
record holds what the other ranks sent.
"""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opscope.hooks.adapters.torch.capture import redistribution
from opscope.hooks.adapters.torch.distributed import ADAPTER as DISTRIBUTED
from opscope.hooks.frameworks.distributed import Membership
from opscope.hooks.ops.op import Op
from opscope.hooks.recording.recorder import Recorder, running_recorder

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
_NEVER_WAITED_FOR = ("irecv", "send")  # Their peer may be waiting for this rank's next call.
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_SPLITS = ("input_split_sizes", "output_split_sizes")
_PATIENCE = 10.0  # Seconds. Ranks may start asynchronous collectives in different orders.
_UNFINISHED = "an asynchronous collective had not finished when it was recorded; its outputs may be partial"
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
        recorder.joined(membership.rank)

    _watchers.add(recorder)
    try:
        with DISTRIBUTED.watch_groups(joined), redistribution.watch(recorder):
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
    waits = name not in _NEVER_WAITED_FOR
    writes = (lambda args, _: tree_leaves(args[0])) if waits else None
    op = Op(name, f"torch.distributed.{name}", "torch", "collective", writes)
    parameters = [parameter.name for parameter in overload._schema.arguments]

    def kernel(keys: Any, *args: Any) -> Any:
        results = []
        given = dict(zip(parameters, args, strict=False))

        def run(*_: Any, **__: Any) -> None:
            with torch._C.DisableTorchFunction():
                results.append(overload.redispatch(keys.remove(_KEY), *args))
                # Inside another op too, which may hand on the pending result to be read.
                if waits and recorder is not None and recorder.recording:
                    _await(results[0], args[0], given.get("async_op", True), recorder)

        recorder = running_recorder()
        tensors = args[: parameters.index("process_group")]
        if recorder is not None and recorder.sees_ops():
            recorder.call(op, run, tensors, _settings(given, recorder))
        elif recorder is not None and recorder.rank_watch and recorder.is_inside_an_op():
            recorder.rank_watch.record_inside(op, run, tensors, _settings(given, recorder))
        else:
            run()
        return results[0]

    return kernel


def _settings(given: dict[str, Any], recorder: Recorder) -> dict[str, Any]:
    settings: dict[str, Any] = {name: given[name] for name in ("root_rank", "src", "dst") if name in given}
    if hasattr(given.get("reduce_op"), "op"):  # PyTorch 2.6 does not say which reduction it is.
        settings["op"] = _REDUCTIONS[given["reduce_op"].op()]
    if recorder.rank_watch:
        group = torch.distributed.ProcessGroup.unbox(given["process_group"])
        settings |= {name: given[name] for name in _SPLITS if name in given}
        with suppress(KeyError):  # A group that was not made through `torch.distributed`.
            ranks = torch.distributed.get_process_group_ranks(group)
            settings |= {"group": group.group_name, "ranks": ranks, "group_rank": group.rank()}
    return settings


def _await(result: Any, tensors: Any, asynchronous: bool, recorder: Recorder) -> None:
    boxed = result[-1] if isinstance(result, tuple) else result
    work = None if boxed is None else torch.distributed.Work.unbox(boxed)
    if work is None:  # It was queued on the current stream.
        return
    # On an accelerator, waiting only orders two streams.
    if asynchronous and all(tensor.is_cpu for tensor in tree_leaves(tensors)) and not _finishes(work):
        recorder.note(_UNFINISHED)
        if recorder.rank_watch:
            recorder.rank_watch.listener.collective_unfinished()
        return
    work.wait()


def _finishes(work: Any) -> bool:
    """On another thread, because some of Gloo's work ends only inside `wait`, which ignores a timeout."""
    ended = threading.Event()

    def wait() -> None:
        with suppress(RuntimeError):  # The program's own thread waits next, and raises it.
            work.wait()
        ended.set()

    _thread.start_new_thread(wait, ())  # A `Thread` would be noted as work that the program handed on.
    return ended.wait(_PATIENCE)
