"""Records one collective. It is waited for, so that its record holds what the other ranks sent.

The program may not wait there itself, and its peers may need its next call before they join this one. So the
wait for an asynchronous collective is bounded, and one that outlasts it is recorded without its results.
"""

from __future__ import annotations

import _thread
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from opscope.hooks.ops.op import Op
from opscope.hooks.recording.recorder import Recorder, running_recorder

_NEVER_WAITED_FOR = ("irecv", "send")  # Their peer may be waiting for this rank's next call.
_UNFINISHED = "an asynchronous collective had not finished when it was recorded, so its record has no outputs"
_OWN_PATIENCE = 10.0  # Seconds, for a collective that the program starts itself.
_FRAMEWORK_PATIENCE = 120.0  # DDP, FSDP and DTensor keep one order on all ranks, so a peer is only slow.
_CALLING_MODULES = (
    "opscope.",
    "torch._ops",
    "torch.overrides",
    "torch.distributed._functional_collectives",
    "torch.distributed.c10d_logger",
    "torch.distributed.distributed_c10d",
    "typing_extensions",
    "warnings",
)

_waits_in_vain: Counter[tuple[object, int]] = Counter()


class Collective(NamedTuple):
    name: str
    tensors: tuple[Any, ...]
    """What it writes, and then what it reads if that is apart."""
    group: Any
    settings: dict[str, Any]
    splits: dict[str, Any]
    asynchronous: bool


_gates: dict[int, Callable[[Collective], None]] = {}


@contextmanager
def gated(gate: Callable[[Collective], None]) -> Iterator[None]:
    """While this thread's recorder runs, `gate` sees each collective first, and may refuse it by raising."""
    _gates[threading.get_ident()] = gate
    try:
        yield
    finally:
        del _gates[threading.get_ident()]


def run_recorded(collective: Callable[[], Collective], start: Callable[[], Any]) -> Any:
    """Gives what `start` gives: the collective's work, or a tuple that ends with that."""
    recorder = running_recorder()
    for thread, gate in [*_gates.items()]:
        if recorder is not None or thread == threading.get_ident():  # A backward pass may have its own.
            with torch._C.DisableTorchFunction():
                gate(collective())
    if recorder is None or not recorder.recording:
        with torch._C.DisableTorchFunction():
            return start()
    call, results, written = collective(), [], []

    def run(*_: Any, **__: Any) -> None:
        with torch._C.DisableTorchFunction():
            results.append(start())
            if call.name not in _NEVER_WAITED_FOR and _wait(call, results[0], recorder):
                written.extend(tree_leaves(call.tensors[0]))

    op = Op(call.name, f"torch.distributed.{call.name}", "torch", "collective", lambda *_: written)
    if recorder.sees_ops():
        recorder.call(op, run, call.tensors, _settings(call, recorder))
    elif recorder.rank_watch and recorder.is_inside_an_op():
        recorder.rank_watch.record_inside(op, run, call.tensors, _settings(call, recorder))
    else:  # It is still waited for, since the op round it may hand on the pending result to be read.
        run()
    return results[0]


def _settings(call: Collective, recorder: Recorder) -> dict[str, Any]:
    if recorder.rank_watch:
        with suppress(KeyError):  # A group that was not made through `torch.distributed`.
            ranks = torch.distributed.get_process_group_ranks(call.group)
            name = torch.distributed.distributed_c10d._world.pg_names[call.group]
            place = {"group": name, "ranks": ranks, "group_rank": call.group.rank()}
            return call.settings | call.splits | place
    return call.settings


def _wait(call: Collective, result: Any, recorder: Recorder) -> bool:
    """Says whether the results have arrived."""
    work = result[-1] if isinstance(result, tuple) else result
    if isinstance(work, torch.ScriptObject):
        work = torch.distributed.Work.unbox(work)
    if work is None:  # It was queued on the current stream.
        return True
    # On an accelerator, waiting only orders two streams.
    if call.asynchronous and all(tensor.is_cpu for tensor in tree_leaves(call.tensors[0])):
        caller = _caller()
        line = caller.f_code, caller.f_lineno
        patience = _FRAMEWORK_PATIENCE if _module_of(caller).startswith("torch.") else _OWN_PATIENCE
        # Halved each time, so that one line holds a job up for twice the patience at most.
        if not _finishes(work, patience * 0.5 ** _waits_in_vain[line]):
            _waits_in_vain[line] += 1
            recorder.note(_UNFINISHED)
            return False
    work.wait()
    return True


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and _module_of(frame).startswith(_CALLING_MODULES):
        frame = frame.f_back
    return frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _finishes(work: Any, seconds: float) -> bool:
    """On another thread, because some of Gloo's work ends only inside `wait`, which ignores a timeout."""
    ended = threading.Event()

    def wait() -> None:
        with suppress(Exception):  # The program's own thread waits next, and raises it.
            work.wait()
        ended.set()

    _thread.start_new_thread(wait, ())  # A `Thread` would be noted as work that the program handed on.
    return ended.wait(seconds)
