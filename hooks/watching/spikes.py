"""Tells a sudden rise of the loss or the gradient norm from their usual noise."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable

_WINDOW = 20
_FEWEST = 5
_RANGES = 3.0
_RISE = 0.5
"""A spike passes the window's highest value by this share of it, and by `_RANGES` times its range."""


class Spikes:
    def __init__(self) -> None:
        self._windows: dict[Hashable, tuple[deque[float], deque[float]]] = defaultdict(
            lambda: (deque(maxlen=_WINDOW), deque(maxlen=_WINDOW))
        )

    def add(self, trained: Hashable, loss: float, gradient_norm: float) -> str:
        """Says what has spiked, if anything. Models that take turns differ in `trained`."""
        losses, norms = self._windows[trained]
        spiked = _spike("the loss", losses, loss), _spike("the gradient norm", norms, gradient_norm)
        return " and ".join(filter(None, spiked))


def _spike(name: str, window: deque[float], value: float) -> str:
    high, low = (max(window), min(window)) if len(window) >= _FEWEST else (float("inf"), 0.0)
    # A NaN here is a gradient that the program has cleaned up.
    is_spike = not value <= high + max(_RANGES * (high - low), _RISE * abs(high)) or value == float("inf")
    if value < float("inf"):
        window.append(value)
    return f"{name} rose to {value:.3g}" if is_spike else ""
