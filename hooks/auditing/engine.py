"""One audit of the code that runs inside a block, on a worker or in the user's own process.

Recorder ──► AuditSink ──► RecordCheck ──► reference process
                 └──► FindingsLog ──► emit(Update) ──► OutcomeBuilder
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opscope.hooks.auditing.findings_log import FindingsLog, Update
from opscope.hooks.auditing.quick.sink import QuickSink
from opscope.hooks.auditing.ranks.sink import RankSink
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.saved_inputs import SavedInputs
from opscope.hooks.auditing.suspects import Suspects
from opscope.hooks.auditing.unsupported import watching_unsupported
from opscope.hooks.frameworks.tensors import tensors_of
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.record import BACKWARD
from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.recorder import Recorder

_BUDGET_MIB = 512


@dataclass(slots=True)
class Run:
    """What the block and the audit tell each other."""

    result: object = None
    """The block may set it to what the program gave. A NaN or Inf that reaches it is harmful."""
    devices: set[str] = field(default_factory=set)
    """Where ops have run."""


@contextlib.contextmanager
def auditing(
    emit: Callable[[Update], None],
    filters: Filters,
    references: Mapping[str, Callable[..., Any]],
    bypass: Sequence[str] = (),
    *,
    quick: bool = False,
    suspects: Suspects | None = None,
) -> Iterator[Run]:
    """Judges each op that this thread runs inside the block. The last update comes as it ends, by any way."""
    saved_inputs, log, pid = SavedInputs(_memory_budget()), FindingsLog(emit), os.getpid()
    sink = (QuickSink if quick else RankSink)(log, saved_inputs, references, filters.phases)
    sink.suspects = suspects
    run = Run(devices=sink.devices)
    if filters.keeps_phase(BACKWARD):  # A backward record is judged from its forward one's inputs.
        filters = replace(filters, phases=None)
    REFERENCE.rest()  # A case table may have left its own references there.
    REFERENCE.warm_up()
    try:
        with watching_unsupported(log), Recorder(sink, filters, bypass=bypass):
            yield run
            sink.snapshots.finish()
        for key in sink.unused_references:
            log.note(f"No op named {key!r} ran, so its reference was not used.")
    finally:
        if os.getpid() == pid:  # A forked child leaves the block too, and the audit is not its own.
            saved_inputs.close()
            REFERENCE.rest()
            sink.finish(lambda: _arrays_in(run.result))


def accelerator_among(devices: set[str]) -> str:
    return min(devices - {"cpu"} or devices, default="")


def _memory_budget() -> int:
    text = os.environ.get("OPSCOPE_AUDIT_MEMORY_MIB", "").strip() or str(_BUDGET_MIB)
    if not text.isdecimal():
        raise ValueError(f"OPSCOPE_AUDIT_MEMORY_MIB is {text!r}; give a whole number of MiB")
    return int(text) << 20


def _arrays_in(value: object) -> Iterator[Array]:
    for leaf in leaves(value):
        if tensors := tensors_of(leaf):
            with contextlib.suppress(ValueError):  # It has no dense values.
                yield tensors.to_numpy(leaf)
