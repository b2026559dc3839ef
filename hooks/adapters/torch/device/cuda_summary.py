"""Summaries on an NVIDIA card, at one launch each.

The kernel writes each to a slot of a ring in pinned memory, and then stamps the slot with the launch's
number. So the host learns that a summary is there, and so that all earlier work on its stream is done,
without a call to CUDA, which on whichever thread would spoil a CUDA graph that is being built.
"""

from __future__ import annotations

import functools
import logging
import math
import struct
import threading
import time
from ctypes import c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opscope.hooks.adapters.torch.device.cuda_driver import CudaError, CudaKernel
from opscope.hooks.tensors import summary
from opscope.hooks.tensors.layout import WALK, Layout, layout_of, memory_at
from opscope.hooks.tensors.summary import PACKED_SUMMARY, Summary

log = logging.getLogger(__name__)

_REQUEST = struct.Struct(f"=5Q{WALK.size}s")
_COUNT = struct.Struct("=8xqq")  # And the number of axes.
_SLOT = struct.Struct(f"={PACKED_SUMMARY.size}xQ8x")
_SLOTS = 8192  # Far more than the launches that the driver lets a host get ahead by.
_THREADS = 2 * summary.COLUMNS
_TILE = 8 * _THREADS
_MOST_BLOCKS = 528  # The last block merges one part in each thread.
_SCRATCH_BYTES = 8 + _THREADS * PACKED_SUMMARY.size
_PAUSE, _PAUSES_PER_CHECK = 20e-6, 1000
_NO_ELEMENTS = WALK.pack(0, 0, 1, *[1] * 16)


class Launch:
    """Calling it waits for the packed summary, and gives None if the card has failed."""

    __slots__ = ("_card", "_number", "_packed", "_stream", "target")

    def __init__(self, card: Card, number: int, stream: int) -> None:
        self._card, self._number, self._stream = card, number, stream
        self._packed: bytes | None = None
        self.target: object = None
        """Memory that the card is writing to, which must live until it is done."""

    def __call__(self) -> bytes | None:
        try:
            return self.wait()
        except CudaError:
            return None

    def wait(self) -> bytes:
        """Raises CudaError if the card has failed."""
        card, pauses, is_overdue = self._card, 0, False
        start = self._number % _SLOTS * _SLOT.size
        while self._packed is None:
            if _SLOT.unpack_from(card.ring, start)[0] == self._number:
                packed = bytes(card.ring[start : start + PACKED_SUMMARY.size])
                self._packed = self._packed or packed  # Another thread may have emptied and reused the slot.
            elif is_overdue:
                raise CudaError(card.failure or "a summary never came from the card")
            elif card.failure or pauses % _PAUSES_PER_CHECK == _PAUSES_PER_CHECK - 1:
                is_overdue = card.has_stopped(self._stream)
            else:
                time.sleep(_PAUSE)
            pauses += 1
        self.target = None
        return self._packed


class Card:
    def __init__(self, index: int) -> None:
        self._index = index
        source = Path(__file__).with_suffix(".cu").read_text()
        self._kernel = kernel = CudaKernel(index, source, "summarize", _REQUEST.size)
        weights = summary.packed_weights()
        self._weights = kernel.uploaded(weights, c_void_p(_current_stream(index)))
        self._ring_address = kernel.host_memory(_SLOTS * _SLOT.size)
        self.ring = memory_at(self._ring_address)[: _SLOTS * _SLOT.size]
        self.failure = ""
        """The error that has stopped the card for good, once that is known."""
        self._launches: list[Launch | None] = [None] * _SLOTS
        self._streams: dict[int, tuple[c_void_p, int]] = {}
        """Each with its scratch memory."""
        self._number = 0
        self._lock = threading.Lock()
        self._try_out(weights)

    def summarize(self, address: int, walk: bytes) -> Launch:
        """Queues the summary on the current stream."""
        key, kernel = _current_stream(self._index), self._kernel
        with self._lock:
            number = self._number = self._number + 1
            place = number % _SLOTS
            if earlier := self._launches[place]:
                earlier()
            slot = self._ring_address + place * _SLOT.size
            blocks = _COUNT.unpack_from(walk)[0] // _TILE + 1
            try:
                if key not in self._streams:
                    self._streams[key] = c_void_p(key), kernel.zeros(_SCRATCH_BYTES, c_void_p(key))
                stream, scratch = self._streams[key]
                _REQUEST.pack_into(kernel.parameter, 0, address, self._weights, scratch, slot, number, walk)
                kernel.launch(min(blocks, _MOST_BLOCKS), _THREADS, stream)
            except CudaError:
                if not self._has_failed(key):
                    raise
            launch = self._launches[place] = Launch(self, number, key)
        return launch

    def copy(self, address: int, target: NDArray[Any]) -> Launch:
        """Queues a copy to pinned memory on the current stream. An empty summary marks its end."""
        key = _current_stream(self._index)
        try:
            self._kernel.download(address, target.ctypes.data, target.nbytes, c_void_p(key))
        except CudaError:
            if not self._has_failed(key):
                raise
        launch = self.summarize(0, _NO_ELEMENTS)
        launch.target = target
        return launch

    def has_stopped(self, stream: int) -> bool:
        """Whether nothing more will come from the stream, because it is idle or the card has failed."""
        try:
            return self._kernel.is_idle(c_void_p(stream))
        except CudaError as error:
            self.failure = str(error)
            return True

    def _has_failed(self, stream: int) -> bool:
        """That is not for a capture to report: PyTorch will, in its own words."""
        return self.has_stopped(stream) and bool(self.failure)

    def _try_out(self, weights: bytes) -> None:
        """Summaries are there to find faults in a device's software, so the host checks theirs."""
        numbers = np.frombuffer(weights, np.int16)[: 300 * 301].reshape(300, 301).T
        layout = layout_of(numbers.shape, (1, 301), "int16")
        assert layout
        got, expected = (
            Summary.unpacked(self.summarize(self._weights, layout.walk).wait()),
            summary.summarize(numbers),
        )
        if not math.dist([*got[:6], *got.sketch], [*expected[:6], *expected.sketch]) < 1e-4 * expected.norm:
            raise CudaError(f"it gave {got} in place of {expected}")


def can_read(layout: Layout) -> bool:
    """The kernel sums in float64, which the squares of float64 may not fit, and follows axes in 32 bits."""
    count, axes = _COUNT.unpack_from(layout.walk)
    return layout.dtype != "float64" and (axes == 1 or count < 1 << 32)


@functools.cache
def card(index: int) -> Card | None:
    """None where the kernel cannot run, as on AMD's cards."""
    if torch.version.cuda is None:
        return None
    try:
        return Card(index)
    except (OSError, CudaError) as error:
        log.warning(
            "summaries on cuda:%d will be slow, since their kernel is not available: %s", index, error
        )
        return None


def _current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)
