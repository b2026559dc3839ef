"""The audit job: runs the target once, and streams a verdict on each of its ops."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opscope.hooks.auditing.findings_log import FindingsLog
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.saved_inputs import Waiting
from opscope.hooks.auditing.sink import AuditSink
from opscope.hooks.frameworks.tensors import tensors_of
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.record import BACKWARD
from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.recorder import Recorder
from opscope.worker.jobs.base import Job

_BUDGET_MIB = 512


def run(job: Job) -> dict[str, Any]:
    """Emits `Update`s, and returns the kinds of device that ops ran on."""
    filters, references = Filters.of(**job.settings["filters"]), job.settings["references"]
    call = job.load()
    REFERENCE.rest()  # A case table may have left its own references there.
    REFERENCE.start()
    ledger = FindingsLog(job.emit)
    waiting = Waiting(int(os.environ.get("OPSCOPE_AUDIT_MEMORY_MIB", _BUDGET_MIB)) << 20)
    sink = AuditSink(ledger, waiting, job.local_device, references, filters.phases)
    if filters.keeps_phase(BACKWARD):  # A backward record is judged from its forward one's inputs.
        filters = replace(filters, phases=None)
    value = None
    try:
        with Recorder(sink, filters, device=job.device):
            value = call()
        for op in references.keys() - sink.ops:
            ledger.note(f"No op named {op!r} ran, so its reference was not used.")
    finally:
        waiting.close()
        REFERENCE.rest()
        sink.finish(lambda: _arrays_in(value))
    return {"wanted": job.local_device.partition(":")[0], "used": sorted(sink.device_kinds)}


def _arrays_in(value: object) -> Iterator[Array]:
    for leaf in leaves(value):
        if tensors := tensors_of(leaf):
            with contextlib.suppress(ValueError):  # It has no dense values.
                yield tensors.to_numpy(leaf)
