"""A call with every op recorded. It streams a trace file, and counts the records."""

from __future__ import annotations

from typing import Any

from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.recorder import Recorder
from opscope.hooks.trace.writer import TraceWriter
from opscope.worker.devices import misplacement
from opscope.worker.jobs.base import Job


def run(job: Job) -> Any:
    call = job.load()
    filters = Filters.of(**job.settings["filters"])
    with (
        TraceWriter(job.stream, values=job.settings["tensors"]) as writer,
        Recorder(writer, filters, device=job.device, bypass=job.settings["bypass"]) as recorder,
    ):
        value = call()
    if problem := misplacement(job.device, job.local_device, recorder.devices):
        raise ValueError(problem)
    return value if job.settings["value"] else None
