"""Times a call. The result holds the fields of a `Timing`, and the first call's output is an event."""

from __future__ import annotations

from typing import Any

from opscope.worker.devices import misplacement
from opscope.worker.jobs.base import Job
from opscope.worker.timing.subject import Subject


def run(job: Job) -> dict[str, Any]:
    settings = job.settings
    subject = Subject(job.load(), job.local_device, job.emit if settings["output"] else None)
    if job.local_device != "cpu" and (
        problem := misplacement(job.device, job.local_device, subject.devices())
    ):
        raise ValueError(problem)
    fields = subject.time(settings["repeats"], settings["min_time"])
    fields["peak_memory"] = subject.peak_memory()
    if settings["by_op"]:
        from opscope.worker.timing.by_op import time_ops

        fields["ops"] = time_ops(subject)
    return fields
