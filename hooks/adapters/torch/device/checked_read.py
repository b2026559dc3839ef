"""Decides how a device is read. Whatever it does beyond a plain copy must first agree with the host.

A device that fails a check, or lacks what the check needs, is read by plain copies from then on.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opscope.hooks.adapters.torch.device import async_read, cuda_summary
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.tensors import summary
from opscope.hooks.tensors.arrays import raw_bytes
from opscope.hooks.tensors.layout import Layout, memory_order
from opscope.hooks.tensors.summary import Summary

log = logging.getLogger(__name__)

_MOST_LAYOUTS = 1 << 14
_SUMMARY_ERROR = 1e-4  # Relative to the norm. Sums in float32 stay below 1e-5.


def plain_copy(tensor: torch.Tensor) -> NDArray[Any]:
    """All that a device must be able to do."""
    with async_read.without_modes():
        return TENSORS.to_numpy(tensor)


def copy_to_host(tensor: torch.Tensor) -> Callable[[], NDArray[Any]] | None:
    if async_read.is_in_a_graph(tensor):
        return None
    if async_read.card_of(tensor) or _copies(tensor.device).allows(tensor):
        return async_read.copy_to_host(tensor)
    return None


def summarize(tensor: torch.Tensor, layout: Layout | None) -> Callable[[], bytes | None] | None:
    """The same figures as `opscope.hooks.tensors.summary.summarize` gives on the host."""
    if async_read.is_in_a_graph(tensor):
        return None
    if not tensor.numel():
        return summary.EMPTY.packed
    if layout and cuda_summary.can_read(layout) and (card := async_read.card_of(tensor)):
        return card.summarize(tensor.data_ptr(), layout.walk)
    # Without a way to send the figures back, the device's ops are not even tried.
    if _copies(tensor.device).works and _summaries(tensor.device).allows(tensor):
        return async_read.summarize_with_ops(tensor)
    return None


class _Shortcut:
    """One way of reading one device. It is tried on a sample, and on the first tensor of each layout."""

    def __init__(self, name: str, agrees: Callable[[torch.Tensor], bool], device: torch.device) -> None:
        self._name, self._agrees, self._device = name, agrees, device
        self._tried: set[Hashable] = set()
        self.works = self._passes(lambda: _sample(device))

    def allows(self, tensor: torch.Tensor) -> bool:
        # Kernels fail by dtype, size and layout, so one sample does not speak for them all.
        layout = tensor.dtype, tensor.shape, tensor.stride(), bool(tensor.storage_offset())
        if self.works and layout not in self._tried:
            if len(self._tried) >= _MOST_LAYOUTS:
                self._tried.clear()
            self._tried.add(layout)
            self.works = self._passes(lambda: tensor)
        return self.works

    def _passes(self, tensor: Callable[[], torch.Tensor]) -> bool:
        try:
            if self._agrees(tensor()):
                return True
        except Exception as error:  # A back end may lack any op or function, and says so in any way.
            log.info("%s has no %s: %r", self._device, self._name, error)
        else:
            log.warning("the %s of %s differ from the host's, and are not used", self._name, self._device)
        return False


@functools.cache
def _copies(device: torch.device) -> _Shortcut:
    return _Shortcut("asynchronous copies", _copy_agrees, device)


@functools.cache
def _summaries(device: torch.device) -> _Shortcut:
    return _Shortcut("summaries", _summary_agrees, device)


def _sample(device: torch.device) -> torch.Tensor:
    """More than one block of a summary, with every kind of value."""
    values = np.random.default_rng(0).normal(0.5, 2, summary.BLOCK + 301).astype(np.float32)
    values[[7, 300, -2]] = math.nan, math.inf, -math.inf
    with async_read.without_modes():
        sample: torch.Tensor = TENSORS.from_numpy(values).to(device)
    return sample


def _copy_agrees(tensor: torch.Tensor) -> bool:
    arrived = async_read.copy_to_host(tensor)()
    expected = np.ascontiguousarray(plain_copy(tensor).transpose(memory_order(tensor.stride())))
    return raw_bytes(arrived) == raw_bytes(expected)


def _summary_agrees(tensor: torch.Tensor) -> bool:
    packed, expected = async_read.summarize_with_ops(tensor)(), summary.summarize(plain_copy(tensor))
    if packed is None:
        return False
    got = Summary.unpacked(packed)
    return (
        (got.nan_count, got.inf_count) == (expected.nan_count, expected.inf_count)
        and np.allclose(got[:2], expected[:2], rtol=_SUMMARY_ERROR, atol=0, equal_nan=True)
        and np.allclose(_sums(got, tensor), _sums(expected, tensor), 0, _SUMMARY_ERROR * expected.norm, True)
    )


def _sums(figures: Summary, tensor: torch.Tensor) -> list[float]:
    """Each is of the size of the norm at most."""
    return [figures.mean * math.sqrt(tensor.numel()), figures.norm, *figures.sketch]
