"""A call with every op recorded. Its events are the bytes of a trace file, in order."""

from __future__ import annotations

from typing import Any

import numpy as np

from opscope.hooks.filters import Filters
from opscope.hooks.recorder import Recorder
from opscope.hooks.trace_writer import TraceWriter
from opscope.worker.job import Job

_PIECE_BYTES = 4 << 20  # A tensor of any size passes through this much of the client's memory at a time.


def run(job: Job) -> Any:
    def write(data: memoryview, records: int) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            job.emit((np.frombuffer(data[start : start + _PIECE_BYTES], np.uint8), records))

    call = job.load()
    filters = Filters.of(**job.settings["filters"])
    with (
        TraceWriter(write, values=job.settings["tensors"]) as writer,
        Recorder(writer, filters, device=job.device),
    ):
        value = call()
    return value if job.settings["value"] else None
