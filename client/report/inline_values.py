"""A small call's numbers as source, so that its repro is one file that can be pasted into a bug report."""

from __future__ import annotations

import re
import textwrap
from typing import Any

import numpy as np

from opscope.hooks.auditing.results import Evidence, Worst
from opscope.hooks.ops.call import Array
from opscope.worker.explanation.plain_values import formula_of

_SHORT_LIST, _LONGEST_LIST = 8, 512
_USUAL_CHECKS, _MOST_CHECKS = 6, 256


def values_source(array: Array, seed: int) -> str | None:
    """An expression for the elements in row-major order. None if it would be too long."""
    if array.size > _SHORT_LIST and (formula := formula_of(array, seed)):
        source, factor = formula
        return source if factor == 1 else f"{source} * {factor!r}"
    if array.size > _LONGEST_LIST:
        return None
    text = re.sub(r"nan|inf", r"np.\g<0>", repr([_number(each) for each in array.reshape(-1)]))
    return "\n     ".join(textwrap.wrap(text, 100))


def checked_elements(evidence: Evidence, worst: Worst, wanders: bool) -> list[tuple[Any, ...]]:
    """The worst element and some others, each as an index, a value and an allowance.

    A fault that `wanders` is elsewhere in each run, so that many more are checked.
    """
    expected = np.asarray(evidence.expected)
    allowance = np.broadcast_to(evidence.allowance, expected.shape)
    spread = np.linspace(0, expected.size - 1, min(expected.size, _MOST_CHECKS if wanders else _USUAL_CHECKS))
    others = (tuple(map(int, np.unravel_index(int(at), expected.shape))) for at in spread)
    return [
        (index, expected[index].item(), float(allowance[index]))
        for index in dict.fromkeys((tuple(worst.index), *others))
    ]


def _number(element: Any) -> Any:
    """With the fewest digits that give the same bits."""
    return (
        element.item()
        if element.dtype.kind in "biu" or element.itemsize > 4
        else float(str(np.float32(element)))
    )
