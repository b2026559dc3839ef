"""The audit job: runs the target once, and streams a verdict on each of its ops."""

from __future__ import annotations

from opscope.hooks.auditing.engine import auditing
from opscope.hooks.auditing.findings_log import Update
from opscope.hooks.recording.filters import Filters
from opscope.worker.devices import misplacement
from opscope.worker.explanation.kept import KeptSuspects
from opscope.worker.jobs.base import Job


def run(job: Job) -> str:
    """Emits `Update`s, and returns what was wrong with where the ops ran, if anything."""
    call = job.load()
    job.emit(Update(init=job.init))
    filters, references = Filters.of(**job.settings["filters"]), job.settings["references"]
    bypass, quick = job.settings["bypass"], job.settings["quick"]
    suspects = KeptSuspects(job.settings["explain"]) if job.settings["explain"] else None
    try:
        with auditing(job.emit, filters, references, bypass, quick=quick, suspects=suspects) as audit:
            audit.result = call()
    finally:
        if suspects is not None:
            suspects.leave_in(job.kept)
    return misplacement(job.device, job.local_device, audit.devices)
