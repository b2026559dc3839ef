"""A plain call."""

from __future__ import annotations

from typing import Any

from opscope.worker.jobs.base import Job


def run(job: Job) -> Any:
    return job.load()()
