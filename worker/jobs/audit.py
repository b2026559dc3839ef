"""The audit job: runs the target once, and streams a verdict on each of its ops."""

from __future__ import annotations

from typing import Any

from opscope.hooks.auditing.engine import auditing
from opscope.hooks.auditing.findings_log import Update
from opscope.hooks.recording.filters import Filters
from opscope.worker.jobs.base import Job


def run(job: Job) -> dict[str, Any]:
    """Emits `Update`s, and returns the kinds of device that ops ran on."""
    call = job.load()
    job.emit(Update(init=job.init))
    with auditing(job.emit, Filters.of(**job.settings["filters"]), job.settings["references"]) as audit:
        audit.result = call()
    return {"wanted": job.local_device.partition(":")[0], "used": sorted(audit.device_kinds)}
