"""Runs a function forward and backward, outside any `ms.grad`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import mindspore as ms
from mindspore.graph.api import _pynative_executor as executor

from opscope.hooks.adapters.mindspore.tensors import can_have_gradient
from opscope.hooks.frameworks.caller import NoBackward


def gradients(
    forward: Callable[[list[Any]], list[Any]],
    tensors: list[Any],
    wanted: Sequence[bool],
    weigh: Callable[[int, Any], Any],
) -> list[Any]:
    """As `Caller.gradients`. `weigh` may also give None, for an output that is not used."""
    weights: list[Any] = []

    def used(*leaves: Any) -> Any:
        ends = []
        for position, output in enumerate(forward(_merged(leaves, tensors, wanted))):
            with ms._no_grad():
                weight = weigh(position, output) if can_have_gradient(output) else None
            if weight is not None:
                ends.append(output)
                weights.append(weight)
        if not ends:
            raise NoBackward("no output has a gradient")
        return ends[0] if len(ends) == 1 else tuple(ends)

    try:
        _, backward = ms.vjp(used, *compress(tensors, wanted))
        found = backward(*weights)
        executor.sync()
    except BaseException:
        executor.clear_res()  # Or the next op would join the graph that was left half made.
        raise
    return _merged(found, [None] * len(tensors), wanted)


def _merged(chosen: Sequence[Any], others: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    remaining = iter(chosen)
    return [next(remaining) if flag else other for other, flag in zip(others, wanted, strict=True)]
