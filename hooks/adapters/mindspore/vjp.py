"""Runs a function forward and backward, outside any `ms.grad`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
from mindspore.graph.api import _pynative_executor as executor


def forward_and_backward(
    forward: Callable[..., Sequence[Any]], tensors: Sequence[Any], weigh: Callable[[int, Any], Any]
) -> tuple[list[Any], list[Any]]:
    """The outputs of `forward(*tensors)`, and a gradient for each of `tensors`.

    `weigh(position, output)` gives the gradient to send back through an output, or None to leave it unused.
    """
    outputs: list[Any] = []
    weights: list[Any] = []

    def used(*leaves: Any) -> Any:
        outputs.extend(forward(*leaves))
        with ms._no_grad():
            weighed = [(output, weigh(position, output)) for position, output in enumerate(outputs)]
        weights.extend(weight for _, weight in weighed if weight is not None)
        ends = tuple(output for output, weight in weighed if weight is not None)
        return ends[0] if len(ends) == 1 else ends

    try:
        _, backward = ms.vjp(used, *tensors)
        gradients = list(backward(*weights))
        executor.sync()
    except BaseException:
        executor.clear_res()  # Or the next op would join the graph that was left half made.
        raise
    return outputs, gradients
