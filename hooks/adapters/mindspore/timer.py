"""Timing MindSpore code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms

from opscope.hooks.adapters.mindspore.tensors import ADAPTER as TENSORS
from opscope.hooks.frameworks.timer import Saved, Stopwatch, Timer

_FLUSH_BYTES = 512 << 20
"""More than twice the L2 cache of an Ascend 910."""


class _AscendStopwatch:
    def __init__(self) -> None:
        self._start = ms.runtime.Event(enable_timing=True)
        self._end = ms.runtime.Event(enable_timing=True)
        self._flush = ms.mint.zeros(_FLUSH_BYTES, dtype=ms.int8)

    def __call__(self, call: Callable[[], Any]) -> float:
        self._flush.zero_()
        self._start.record()
        call()
        self._end.record()
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000


class _SavedCopy:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._copy = TENSORS.to_numpy(tensor).copy()

    def changed(self) -> bool:
        return TENSORS.to_numpy(self._tensor).tobytes() != self._copy.tobytes()

    def restore(self) -> None:
        with ms._no_grad():
            self._tensor.copy_(TENSORS.from_numpy(self._copy))


class MindSporeTimer(Timer):
    def stopwatch(self, local_device: str) -> Stopwatch | None:
        return _AscendStopwatch() if local_device.startswith("npu") else None

    @contextmanager
    def watch_memory(self, local_device: str, report: Callable[[int], None]) -> Iterator[None]:
        if local_device == "cpu":  # MindSpore keeps no count there.
            yield
            return
        ms.runtime.reset_peak_memory_stats()
        before = ms.runtime.memory_allocated()
        yield
        report(ms.runtime.max_memory_allocated() - before)

    def save(self, tensor: Any) -> Iterable[Saved]:
        return [_SavedCopy(tensor)]


ADAPTER = MindSporeTimer()
