"""Timing PyTorch code."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from opscope.hooks.frameworks.timer import Saved, Stopwatch, Timer

_FLUSH_BYTES = 256 << 20
"""Several times the L2 cache of any current card."""
_PAUSE_SECONDS = 0.02
_SAMPLE_BYTES = 1 << 20


class _EventStopwatch:
    def __init__(self, local_device: str) -> None:
        self._backend = _backend(local_device)
        self._start = self._backend.Event(enable_timing=True)
        self._end = self._backend.Event(enable_timing=True)
        self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=local_device)

    def __call__(self, call: Callable[[], Any]) -> float:
        # The host queues the call while the device is still flushing, which keeps launch time out.
        self._flush.zero_()
        self._start.record()
        call()
        self._end.record()
        self._backend.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000


class _SavedTensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._alias = tensor.detach()  # keeps the layout, which `t_` and `resize_` change
        self._copy = self._on_host()  # A model may fill its device.

    def changed(self) -> bool:
        # Not `_version`: fused optimizers and BatchNorm write without raising it.
        return self._reshaped() or not torch.equal(_bits(self._on_host()), _bits(self._copy))

    def restore(self) -> None:
        if self._reshaped():
            self._tensor.data = self._alias
        with torch.inference_mode(self._alias.is_inference()):
            _without_repeats(self._alias).copy_(self._copy)

    def _reshaped(self) -> bool:
        return _layout(self._tensor) != _layout(self._alias)

    def _on_host(self) -> torch.Tensor:
        values = _without_repeats(self._alias)
        return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)


class _SavedGradient:
    """A backward pass adds to the gradient that it finds, which is other work than making the first."""

    def __init__(self, leaf: torch.Tensor) -> None:
        self._leaf = leaf
        self._copy = None if leaf.grad is None else leaf.grad.clone()

    def changed(self) -> bool:
        return self._leaf.grad is not None or self._copy is not None

    def restore(self) -> None:
        self._leaf.grad = None if self._copy is None else self._copy.clone()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Drops the expanded dimensions, to which PyTorch refuses to write."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@contextmanager
def _watch_host(report: Callable[[int], None]) -> Iterator[None]:
    # The public profiler gives the same events, but prints to stderr and starts the device's tracer.
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch._C._autograd._enable_profiler_legacy(config)
    try:
        yield
    finally:
        threads: Any = torch._C._autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events.sort(key=lambda event: event.start_us())
    report(max(itertools.accumulate((event.cpu_memory_usage() for event in events), initial=0)))


@contextmanager
def _watch_device(backend: Any, report: Callable[[int], None]) -> Iterator[None]:
    backend.reset_peak_memory_stats()
    before = backend.memory_allocated()
    yield
    report(backend.max_memory_allocated() - before)


def _backend(local_device: str) -> Any:
    """`torch.cuda`, or a vendor's like it."""
    return torch.get_device_module(torch.device(local_device))


@functools.cache
def _has_clock(local_device: str) -> bool:
    """Whether the device has events, and they time a pause as the host does."""

    def pause() -> None:
        _backend(local_device).synchronize()
        time.sleep(_PAUSE_SECONDS)

    try:
        stopwatch = _EventStopwatch(local_device)
        began = time.perf_counter()
        seconds = stopwatch(pause)
    except Exception:  # A back end may lack any op or function, and says so in any way.
        return False
    return 0.8 * _PAUSE_SECONDS < seconds < 1.2 * (time.perf_counter() - began)


@functools.cache
def _counts_memory(local_device: str) -> bool:
    """Whether the device has memory statistics, and they notice an allocation."""
    peaks: list[int] = []
    try:
        with _watch_device(_backend(local_device), peaks.append):
            torch.empty(_SAMPLE_BYTES, dtype=torch.int8, device=local_device)
    except Exception:
        return False
    return _SAMPLE_BYTES <= peaks[0] <= 4 * _SAMPLE_BYTES


class TorchTimer(Timer):
    def stopwatch(self, local_device: str) -> Stopwatch | None:
        return _EventStopwatch(local_device) if local_device != "cpu" and _has_clock(local_device) else None

    def watch_memory(self, local_device: str, report: Callable[[int], None]) -> AbstractContextManager[None]:
        if local_device == "cpu":
            return _watch_host(report)
        return (
            _watch_device(_backend(local_device), report) if _counts_memory(local_device) else nullcontext()
        )

    def save(self, tensor: Any) -> Iterable[Saved]:
        if _is_plain(tensor):
            yield _SavedTensor(tensor)
            if tensor.requires_grad and tensor.is_leaf:
                yield _SavedGradient(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    exotic = tensor.is_quantized or tensor.is_nested or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not exotic


ADAPTER = TorchTimer()
