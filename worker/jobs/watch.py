"""The watch job: runs the target, and now and then sends all that the watch has found."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict

from opscope.hooks.auditing.results import Finding
from opscope.hooks.watching.engine import Observer, Watch
from opscope.hooks.watching.options import Options
from opscope.worker.jobs.base import Job

_SECONDS_BETWEEN = 30.0  # What an interrupted run can lose of its norms.


def run(job: Job) -> None:
    """Emits an outcome, a course and the findings that are new."""
    call, sender = job.load(), _Sender(job)
    try:
        with sender.watch.running(warm=True):
            call()
    finally:
        sender.found([])


class _Sender(Observer):
    def __init__(self, job: Job) -> None:
        self._emit, self._due = job.emit, 0.0
        self.watch = Watch(Options(**job.settings["options"]), job.settings["references"], self, job.init)

    def stepped(self) -> None:
        if time.monotonic() >= self._due:
            self.found([])

    def found(self, findings: Sequence[Finding]) -> None:
        self._emit((self.watch.outcome(), asdict(self.watch.course()), list(findings)))
        self._due = time.monotonic() + _SECONDS_BETWEEN
