"""Timing NumPy code."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from opscope.hooks.frameworks.timer import Saved, Timer


class _SavedArray:
    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self._copy = array.copy()

    def changed(self) -> bool:
        return self._array.tobytes() != self._copy.tobytes()

    def restore(self) -> None:
        self._array[...] = self._copy


class NumpyTimer(Timer):
    @contextmanager
    def watch_memory(self, local_device: str, report: Callable[[int], None]) -> Iterator[None]:
        """NumPy tells tracemalloc of its buffers, so the figure takes in Python's own objects too."""
        if local_device != "cpu" or tracemalloc.is_tracing():
            yield
            return
        tracemalloc.start()
        try:
            yield
            report(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    def save(self, tensor: Any) -> Iterable[Saved]:
        return [_SavedArray(tensor)] if tensor.flags.writeable else []


ADAPTER = NumpyTimer()
