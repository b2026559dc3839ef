"""Warms a call up and samples it. How a sample is taken is the stopwatch's business."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

_WINDOW_SECONDS = 0.03
_WINDOW_SAMPLES = 5
_STABLE = 1.03
"""The most by which a warm window may be faster than the one before it."""
_DRIFT = 1.25
"""Samples whose start was this much slower than their end were still warming up."""
_ATTEMPTS = 3
_PATIENCE_SECONDS = 2.0
"""After this long, a window, the warm-up or the sampling makes do with what it has."""
_ENOUGH_SAMPLES = 20
_LEAST_SAMPLES = 5
_PRECISION = 0.01
"""The standard error of the median, as a share of it, at which sampling may stop."""


@dataclass(frozen=True, slots=True)
class Samples:
    seconds: list[float]
    warmups: int
    """How many samples were taken and dropped."""
    settled: bool
    """False if the call was still getting faster at the end."""


def sample(take: Callable[[], float], repeats: int | None, min_time: float) -> Samples:
    """Samples by `take` until that is stable, then `repeats` times or, without, as often as it needs."""
    warmups = _warm_up(take)
    seconds = _collect(take, repeats, min_time)
    for _ in range(_ATTEMPTS - 1):
        if not _drifts(seconds):
            break
        warmups += len(seconds)
        seconds = _collect(take, repeats, min_time)
    return Samples(seconds, warmups, not _drifts(seconds))


def _warm_up(take: Callable[[], float]) -> int:
    began = time.perf_counter()
    count, before = 0, float("inf")
    while True:
        window = _at_least(take, _WINDOW_SECONDS, _WINDOW_SAMPLES)
        count += len(window)
        now = statistics.median(window)
        if before <= now * _STABLE or time.perf_counter() - began > _PATIENCE_SECONDS:
            return count
        before = now


def _collect(take: Callable[[], float], repeats: int | None, min_time: float) -> list[float]:
    if repeats:
        return [take() for _ in range(repeats)]
    seconds = _at_least(take, min_time, _ENOUGH_SAMPLES)
    seconds += [take() for _ in range(_LEAST_SAMPLES - len(seconds))]
    for _ in range(3):
        if _drifts(seconds) or _standard_error(seconds) <= _PRECISION * statistics.median(seconds):
            break
        seconds += _at_least(take, min_time, 1)
    return seconds


def _at_least(take: Callable[[], float], duration: float, count: int) -> list[float]:
    began = time.perf_counter()
    seconds = [take()]
    while (spent := time.perf_counter() - began) < duration or (
        len(seconds) < count and spent < _PATIENCE_SECONDS
    ):
        seconds.append(take())
    return seconds


def _standard_error(seconds: list[float]) -> float:
    """Of the median, estimated from the quartiles so that outliers do not count."""
    low, _, high = statistics.quantiles(seconds)
    return float(0.93 * (high - low) / len(seconds) ** 0.5)


def _drifts(seconds: list[float]) -> bool:
    third = len(seconds) // 3
    if third < 3:
        return False
    # Quartiles, not medians: samples that are merely noisy overlap.
    return statistics.quantiles(seconds[:third])[0] > _DRIFT * statistics.quantiles(seconds[-third:])[2]
