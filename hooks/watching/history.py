"""The loss and each module's norms over a run of any length, in a fixed amount of memory.

Each column holds the largest value of a stretch of steps, so a spike stays visible. When the columns run
out, neighbours are merged and the stretches double.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.frameworks.training import Holder, Norms

COLUMNS = 256
_BATCH = 32
_LOSS, _GRADIENT_NORM, _FIRST_MODULE = range(3)
_NONE = -math.inf


class History:
    def __init__(self) -> None:
        self._holders: dict[Holder, int] = {}
        """Each has two rows: this one for its gradients, and the next for its weights."""
        self._table = np.full((_FIRST_MODULE, COLUMNS), _NONE)
        self._stride, self._used = 1, 0
        self._waiting: list[tuple[int, float | None, float, Norms]] = []
        self._places = functools.lru_cache(maxsize=16)(self._place)

    def add(self, step: int, loss: float | None, gradient_norm: float, norms: Norms) -> None:
        """NumPy is several times quicker for a few steps together than between a model's large ops."""
        self._waiting.append((step, loss, gradient_norm, norms))
        if len(self._waiting) >= _BATCH:
            self._catch_up()

    def by_module(self, norms: list[float], holders: tuple[Holder, ...]) -> dict[str, float]:
        """One step's norms of parameters, as those of their modules."""
        rows, groups = self._places(holders)
        names = self._names()
        return {names[row]: norm for row, norm in zip(rows, _joined(norms, groups).tolist(), strict=True)}

    def form(self) -> dict[str, Any]:
        """As plain data. None stands where nothing was measured."""
        self._catch_up()
        rows = [[_rounded(value) for value in row] for row in self._table[:, : self._used].tolist()]
        return {
            "steps": list(range(0, self._used * self._stride, self._stride)),
            "loss": rows[_LOSS],
            "gradient_norm": rows[_GRADIENT_NORM],
            "modules": {
                name: {"gradient": rows[row], "weight": rows[row + 1]} for row, name in self._names().items()
            },
        }

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        for figures in waiting:
            self._enter(*figures)

    def _enter(self, step: int, loss: float | None, gradient_norm: float, norms: Norms) -> None:
        while step // self._stride >= COLUMNS:
            halved = np.maximum(self._table[:, ::2], self._table[:, 1::2])
            self._table = np.hstack([halved, np.full_like(halved, _NONE)])
            self._stride *= 2
        rows, groups = self._places(norms.holders)
        self._used = step // self._stride + 1
        column = self._table[:, self._used - 1]
        if loss is not None:
            column[:_FIRST_MODULE] = np.maximum(column[:_FIRST_MODULE], (loss, gradient_norm))
        column[rows] = np.maximum(column[rows], _joined(norms.gradients, groups))
        if norms.weights is not None:
            column[rows + 1] = np.maximum(column[rows + 1], _joined(norms.weights, groups))

    def _names(self) -> dict[int, str]:
        several = len({holder.model for holder in self._holders} - {""}) > 1
        return {
            row: ".".join(filter(None, holder)) if several or not holder.path else holder.path
            for holder, row in self._holders.items()
        }

    def _place(self, holders: tuple[Holder, ...]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The rows of the modules, and which of those each parameter is in."""
        for holder in holders:
            self._holders.setdefault(holder, _FIRST_MODULE + 2 * len(self._holders))
        missing = _FIRST_MODULE + 2 * len(self._holders) - len(self._table)
        self._table = np.vstack([self._table, np.full((missing, COLUMNS), _NONE)])
        return np.unique(np.array([self._holders[each] for each in holders], np.intp), return_inverse=True)


def _joined(norms: list[float], groups: NDArray[np.intp]) -> NDArray[np.float64]:
    """A parameter that was not measured has a negative norm."""
    with np.errstate(all="ignore"):
        sums = np.bincount(groups, np.square(np.maximum(norms, 0)))
        return np.where(np.bincount(groups, ~np.less(norms, 0)), np.sqrt(sums), _NONE)


def _rounded(value: float) -> float | None:
    return None if value == _NONE else float(f"{value:.4g}")
