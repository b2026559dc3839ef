"""Float64 replays of a call with other values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.opinions.finite_differences import Differences
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.tensors.formats import eps_of


def replay_wide(function: Callable[..., Any], call: OpCall) -> Results:
    return adapter(call.framework, Replayer).replay(function, call.mapped(widened), wide=True)


def forward_with(call: OpCall, values: Mapping[int, Array]) -> OpCall:
    """The forward call of a backward one, with `values` for the inputs at their positions."""
    inputs = [values.get(position, value) for position, value in enumerate(call.inputs)]
    return replace(call, inputs=inputs, grad_outputs=None)


def weighted(call: OpCall, outputs: list[Array | None] | list[Array]) -> list[Array]:
    """The outputs that a gradient came back to."""
    pairs = zip(outputs, call.grad_outputs or (), strict=True)
    return [output for output, weight in pairs if output is not None and weight is not None]


def weights_of(call: OpCall) -> list[Array]:
    return [weight for weight in call.grad_outputs or () if weight is not None]


def differences_in_float64(
    function: Callable[..., Any], call: OpCall, position: int, gradient: Array
) -> Differences:
    def evaluate(value: Array) -> list[Array]:
        return weighted(call, replay_wide(function, forward_with(call, {position: value})).outputs)

    value = widened(call.inputs[position])
    return Differences(evaluate, value, gradient, weights_of(call), eps_of("float64"))
