"""How much an op may add to a difference that it is handed, judging by its tensors' summaries.

All errors are relative, in norm. The audit learns an op's conditioning by running it again. A comparison has
only the traces, so it estimates that from the sizes of the op's tensors and from what kind of op it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from opscope.client.comparison.roles import traits
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry
from opscope.hooks.ops.traits import UNINITIALISED, Part, Reduction, Traits
from opscope.hooks.tensors.formats import FLOAT16_BACKWARD, eps_of, limits_of, lowered_eps, sum_error

SLACK = 4
"""How much rounding noise may grow in one op beyond its gain."""
SLACK_FOR_ESTIMATES = 6
SLACK_AFTER_DIVERGENCE = 20
"""A fault is no noise: it may lie just where the next op is most sensitive."""

_SUM_ERRORS = 2
"""Each side has its own."""
_WORST_UNDERFLOW = 0.1
"""An output that loses more than this to underflow has diverged. Gradients in float16 do so routinely."""


def is_uninitialised(record: Record) -> bool:
    return record.phase == FORWARD and traits(record).skip == UNINITIALISED


def is_float(entry: TensorEntry) -> bool:
    return eps_of(entry.dtype) > 0


class Growth(NamedTuple):
    gain: float
    """What the op multiplies its inputs' errors and its own rounding by."""
    rounding: float
    pole: float
    """A further gain for its inputs' errors alone, from dividing by values near 0."""


def growth(record: Record, call: Record, position: int, result: TensorEntry) -> Growth:
    """For one result of `record`. `call` is its forward record, or itself if there is none."""
    inputs = [entry for entry in call.inputs if is_float(entry)]
    if record.phase == FORWARD:
        scale = _output_scale(record, inputs, result) if inputs else 0.0
    else:
        scale = _gradient_scale(record, call, position, result)
    # A result that is much smaller than its terms keeps their absolute error.
    gain = max(1.0, scale / result.norm) if result.norm else math.inf if scale else 1.0
    if inputs:
        gain *= _sensitivity(record, inputs)
    return Growth(gain, _rounding(record, call, result), _pole(record, call, inputs[-1]) if inputs else 1.0)


def flips(record: Record, call: Record, result: TensorEntry, noise: float) -> float:
    """The error from elements that fall on either side of a jump, if the call's inputs differ by `noise`."""
    jump = traits(call).jump
    if noise and (jump is Part.VALUE or (not is_float(result) and any(map(is_float, call.inputs)))):
        return math.inf
    if record.phase == FORWARD or jump is not Part.SLOPE or noise * _size(result) < 1e-4:
        return 0.0
    many = 4 * math.sqrt(noise) * _largest(record.grad_outputs, _norm)
    one = _largest(record.grad_outputs, lambda entry: max(abs(entry.min or 0), abs(entry.max or 0)))
    return (many + 2 * one) / result.norm if result.norm else math.inf


def _output_scale(record: Record, inputs: list[TensorEntry], result: TensorEntry) -> float:
    """The norm that an output would have if its terms did not cancel. 0 if they can't."""
    op = traits(record)
    element, shrinkage = 0.0, _size(inputs[0]) / max(_size(result), 1)
    if op.engine:
        if len(inputs) > 1 and not _is_layered(record):
            left, right = sorted(inputs, key=lambda entry: len(entry.shape) < 2)[:2]
            terms = right.shape[1:] if op.convolves else left.shape[-1:]
            element = _rms(left) * _rms(right) * math.sqrt(math.prod(terms))
    elif op.reduction is Reduction.SUM and shrinkage > 1:
        element = _rms(inputs[0]) * math.sqrt(shrinkage)
    elif op.cancels or shrinkage > 1:
        element = _rms(inputs[0])
    elif op.logarithm:
        element = 1.0
    return element * math.sqrt(_size(result))


def _gradient_scale(record: Record, call: Record, position: int, result: TensorEntry) -> float:
    """The same for the gradient of an input."""
    op = traits(call)
    incoming, output = _largest(record.grad_outputs, _norm), _largest(call.outputs, _rms)
    source = call.inputs[position] if position < len(call.inputs) else None
    if op.reduction is Reduction.LOSS:
        # Where the prediction is near its target, the gradient is a difference of the two.
        nearness = _rms(source) / math.sqrt(output) if source and output else 1.0
        return max(incoming / math.sqrt(_size(result) or 1), _norm(result) * nearness)
    if _mixes(op) and source and len(source.shape) > 1 and _rms(source):
        # Changing an input by a share of itself changes the output by about that share.
        return incoming * (output if op.steep else output / _rms(source))
    if _mixes(op) or _size(result) < _largest(record.grad_outputs, _size):
        multiplies = op.pointwise and op.scales and not op.divides
        factors = [entry for entry in call.inputs if entry is not source and multiplies]
        return incoming * (_largest(factors, _rms) or 1)
    return incoming / 4 if op.saturates else 0.0


def _sensitivity(record: Record, inputs: list[TensorEntry]) -> float:
    """How much the op's slope on these inputs multiplies a relative error."""
    op, first = traits(record), inputs[0]
    gain = 2.0 if _is_layered(record) else 1.0
    if op.steep:  # The maximum, because a mask's huge negative values say nothing of the slope.
        gain *= max(1, min(_rms(first), abs(first.max or 0)))
    if op.attends and len(inputs) > 2 and first.shape:
        gain *= max(1, _rms(first) * _rms(inputs[1]) * math.sqrt(first.shape[-1]) / 2)
    if op.centres and _rms(first):
        gain /= math.sqrt(max(1 - ((first.mean or 0) / _rms(first)) ** 2, 1e-12))
    # A summary does not show a channel whose mean is far above its spread.
    return gain * 4 if op.per_channel else gain


def _pole(record: Record, call: Record, last: TensorEntry) -> float:
    """`last` is the call's last input that is a float."""
    op = traits(call)
    if op.pole is None or (op.pole is Part.SLOPE and record.phase == FORWARD):
        return 1.0
    leads = last is call.inputs[0] and call.args and isinstance(call.args[0], TensorSlot)
    if op.divides and leads and ".__r" not in call.function:  # It is divided by a number.
        return 1.0
    low, high = last.min or 0, last.max or 0
    has_one_sign = low * high > 0
    return max(1, _rms(last) / min(abs(low), abs(high)) if has_one_sign else _size(last))


def _rounding(record: Record, call: Record, result: TensorEntry) -> float:
    taken = [entry for entry in (*call.inputs, *record.grad_outputs) if entry and is_float(entry)]
    op = traits(call)
    formats = [limits for entry in (*taken, *call.outputs, result) if (limits := limits_of(entry.dtype))]
    # What autocast did shows in the dtypes.
    epsilon = max([lowered_eps(call.precision, op.engine), *(each.eps for each in formats)])
    if record is not call and op.engine and result.dtype == "float16":
        epsilon = max(epsilon, lowered_eps(call.precision, FLOAT16_BACKWARD))
    # Sums are taken in float32 or better, in an order that each kernel picks.
    terms = [_size(entry) / max(_size(result), 1) for entry in taken]
    if _mixes(op):
        terms += [length for entry in taken for length in entry.shape]
    summing = _SUM_ERRORS * sum_error(max(terms, default=0), epsilon)
    lost = max((each.smallest for each in formats), default=0.0) * math.sqrt(_size(result))
    underflow = lost / (result.norm or lost or 1)
    return epsilon + summing + (min(underflow, _WORST_UNDERFLOW) if record.phase == FORWARD else underflow)


def _mixes(op: Traits) -> bool:
    """Whether each result depends on many inputs, by more than adding them up."""
    return not (op.pointwise or op.reduction or op.random)


def _is_layered(record: Record) -> bool:
    return traits(record).layered or record.kind != "builtin"


def _largest(entries: Iterable[TensorEntry | None], measure: Callable[[TensorEntry], float]) -> float:
    return max((measure(entry) for entry in entries if entry), default=0.0)


def _size(entry: TensorEntry) -> int:
    return math.prod(entry.shape)


def _norm(entry: TensorEntry) -> float:
    return entry.norm or 0.0


def _rms(entry: TensorEntry) -> float:
    return _norm(entry) / math.sqrt(_size(entry) or 1)
