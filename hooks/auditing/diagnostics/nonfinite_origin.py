"""Describes a NaN or Inf that an op gave, and that a correct kernel gives too."""

from __future__ import annotations

import math

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import largest_finite, widened
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Evidence, Worst
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.tensors.formats import limits_of

_MOST_NAMED = 3


def nonfinite_origin_in(call: OpCall, pair: Pair, elementwise: bool) -> Fault | None:
    """An overflow is chosen before a NaN, and a NaN before an Inf. None if all of `pair` is finite."""
    limits = limits_of(pair.dtype)
    if limits is None or np.isfinite(pair.got).all():
        return None
    got, dtype = widened(pair.got), pair.dtype.name
    overflows = ~np.isfinite(got) & np.isfinite(pair.expected)
    if overflows.any():
        chosen, worst = overflows, pair.worst(np.where(overflows, np.abs(pair.expected), -1))
        event = f"overflows {dtype} on the way to a true value of {worst.expected:.6g}"
        if abs(worst.expected) > 0.99 * limits.largest:
            event = f"overflows {dtype} (up to {limits.largest:.6g}) with {worst.expected:.6g}"
    else:
        chosen = np.isnan(got) if np.isnan(got).any() else np.isinf(got)
        worst = pair.worst(chosen)
        event = "becomes NaN" if math.isnan(worst.got) else f"becomes {worst.got}"
        if math.isinf(worst.got) and not _may_be_a_pole(call, pair, worst.index, elementwise):
            event = f"overflows {dtype} (up to {limits.largest:.6g}) to {worst.got}"
    share = f"{np.count_nonzero(chosen):,} of {got.size:,} elements"
    message = f"{pair.name} {event}{_cause(call, pair, worst.index, elementwise)} ({share})"
    return Fault("nonfinite", message, worst, evidence=Evidence(call, pair.expected, np.zeros(())))


def is_overflow(worst: Worst) -> bool:
    """Whether the true value is finite, and only too large for its dtype."""
    return math.isfinite(worst.expected)


def _operands(call: OpCall) -> dict[str, Array]:
    named = {f"input {n}": array for n, array in enumerate(call.inputs)}
    gradients = enumerate(call.grad_outputs or ())
    named |= {f"the gradient of output {n}": array for n, array in gradients if array is not None}
    return {name: array for name, array in named.items() if array.size and array.dtype.kind != "b"}


def _at(array: Array, pair: Pair, index: tuple[int, ...]) -> complex | None:
    """The element of an operand that broadcasts to the result's element. None if it does not."""
    try:
        value: complex = widened(np.asarray(np.broadcast_to(array, pair.got.shape)[index])).item()
    except ValueError:
        return None
    return value


def _may_be_a_pole(call: OpCall, pair: Pair, index: tuple[int, ...], elementwise: bool) -> bool:
    """Whether the true value may be infinite, as those of `1 / 0`, `atanh(1)` and `inf + 1` are."""
    values = [_at(array, pair, index) for array in _operands(call).values()]
    numbers = [leaf for leaf in call.template[0] if isinstance(leaf, int | float)]
    numbers += [0 for array in call.inputs if array.dtype.kind == "b"]
    return not elementwise or any(
        value is None or abs(value) in (0, 1) or not math.isfinite(abs(value)) for value in values + numbers
    )


def _cause(call: OpCall, pair: Pair, index: tuple[int, ...], elementwise: bool) -> str:
    """The values that gave the element, or where many did, the operands that hold the largest."""
    operands = _operands(call)
    values = {name: _at(array, pair, index) for name, array in operands.items()} if elementwise else {}
    facts = [f"{name} is {value:.6g}" for name, value in values.items() if value is not None]
    if not facts:
        floats = {name: array for name, array in operands.items() if limits_of(array.dtype)}
        facts = [f"{name} holds Inf" for name, array in floats.items() if np.isinf(array).any()]
        sizes = sorted(((largest_finite(array), name) for name, array in floats.items()), reverse=True)
        facts = facts or [f"{name} reaches {size:.6g} in size" for size, name in sizes[:2]]
    return f", where {' and '.join(facts[:_MOST_NAMED])}" if facts else ""
