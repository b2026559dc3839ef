"""How much an op may add to a difference that it is handed, judging by its tensors' summaries.

All errors are relative, in norm. The audit learns an op's conditioning by running it again. A comparison has
only the traces, so it estimates that from the sizes of the op's tensors and from what kind of op it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from opscope.client.comparison.distance import FLOAT32_EPSILON, limits
from opscope.client.comparison.side import common_name
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry
from opscope.hooks.ops.traits import RANDOM, UNINITIALISED, traits_of

SLACK = 4
"""How much rounding noise may grow in one op beyond its gain."""
SLACK_FOR_ESTIMATES = 6
SLACK_AFTER_DIVERGENCE = 20
"""A fault is no noise: it may lie just where the next op is most sensitive."""

_TF32_EPSILON = 2.0**-10
_WORST_UNDERFLOW = 0.1
"""An output that loses more than this to underflow has diverged. Gradients in float16 do so routinely."""

_KINDS = {
    "random": "*dropout* rrelu",
    "overwriting": "copy fill zero",
    "difference": "add sub rsub subtract lerp addcmul addcdiv diff cross",
    "sum": "*sum",
    "average": "*mean *avg_pool*",
    "loss": "*loss *cross_entropy* kl_div",
    "logarithm": "log log2 log10",
    "centring": "layer_norm batch_norm group_norm instance_norm var* std*",
    "centring by channel": "batch_norm instance_norm",
    "steep": "exp exp2 expm1 sin cos tan sinh cosh polar *softmax sigmoid tanh *cross_entropy",
    "attention": "*attention*",
    "composite": "*attention* lstm* gru* rnn* *transformer*",
    "quotient": "div divide true_divide",
    "pole": "div divide true_divide reciprocal rsqrt log log2 log10 addcdiv atan2",
    "pole in its slope": "sqrt",
    "jump": "round floor ceil trunc sign sgn frac fmod remainder floor_divide heaviside *quantize* unique*"
    " hist* *inv inverse *solve* *svd* *eig *eigh qr *_qr *det *cholesky*",
    "jump in its slope": "*relu* threshold hard* clamp* clip abs amax amin max* min* *max_pool* *sort topk"
    " *median kthvalue l1_loss *shrink grid_sample",
}


@functools.lru_cache(maxsize=4096)
def _kinds(op: str, is_builtin: bool) -> frozenset[str]:
    kinds = {kind for kind, row in _KINDS.items() if any(fnmatchcase(op, pattern) for pattern in row.split())}
    traits = traits_of(op)
    from_audit = {
        "random": traits.skip == RANDOM,
        "overwriting": traits.skip == RANDOM,
        "unset": traits.skip == UNINITIALISED,
        "cast": traits.casts,
        "product": traits.engine,
        "saturating": traits.saturates,
        "mixing": not (traits.pointwise or kinds & {"sum", "average", "loss", "random"}),
        "composite": not is_builtin,
    }
    return frozenset(kinds | {kind for kind, holds in from_audit.items() if holds})


def is_a(record: Record, kind: str) -> bool:
    return kind in _kinds(common_name(record), record.kind == "builtin")


def read_by(record: Record) -> Sequence[TensorEntry | None]:
    """The tensors that a record's results depend on, leaving aside a backward record's forward call."""
    if record.phase != FORWARD:
        return record.grad_outputs
    return record.inputs[1:] if record.changed and is_a(record, "overwriting") else record.inputs


def is_float(entry: TensorEntry) -> bool:
    return limits(entry.dtype).epsilon > 0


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
    if noise and (is_a(call, "jump") or (not is_float(result) and any(map(is_float, call.inputs)))):
        return math.inf
    if record.phase == FORWARD or not is_a(call, "jump in its slope") or noise * _size(result) < 1e-4:
        return 0.0
    many = 4 * math.sqrt(noise) * _largest(record.grad_outputs, _norm)
    one = _largest(record.grad_outputs, lambda entry: max(abs(entry.min or 0), abs(entry.max or 0)))
    return (many + 2 * one) / result.norm if result.norm else math.inf


def _output_scale(record: Record, inputs: list[TensorEntry], result: TensorEntry) -> float:
    """The norm that an output would have if its terms did not cancel. 0 if they can't."""
    element, shrinkage = 0.0, _size(inputs[0]) / max(_size(result), 1)
    if is_a(record, "product"):
        if len(inputs) > 1 and not is_a(record, "composite"):
            left, right = sorted(inputs, key=lambda entry: len(entry.shape) < 2)[:2]
            terms = right.shape[1:] if "conv" in common_name(record) else left.shape[-1:]
            element = _rms(left) * _rms(right) * math.sqrt(math.prod(terms))
    elif is_a(record, "sum") and shrinkage > 1:
        element = _rms(inputs[0]) * math.sqrt(shrinkage)
    elif is_a(record, "difference") or shrinkage > 1:
        element = _rms(inputs[0])
    elif is_a(record, "logarithm"):
        element = 1.0
    return element * math.sqrt(_size(result))


def _gradient_scale(record: Record, call: Record, position: int, result: TensorEntry) -> float:
    """The same for the gradient of an input."""
    incoming, output = _largest(record.grad_outputs, _norm), _largest(call.outputs, _rms)
    source = call.inputs[position] if position < len(call.inputs) else None
    if is_a(call, "loss"):
        # Where the prediction is near its target, the gradient is a difference of the two.
        nearness = _rms(source) / math.sqrt(output) if source and output else 1.0
        return max(incoming / math.sqrt(_size(result) or 1), _norm(result) * nearness)
    if is_a(call, "mixing") and source and len(source.shape) > 1 and _rms(source):
        # Changing an input by a share of itself changes the output by about that share.
        return incoming * (output if is_a(call, "steep") else output / _rms(source))
    if is_a(call, "mixing") or _size(result) < _largest(record.grad_outputs, _size):
        factors = [entry for entry in call.inputs if entry is not source and common_name(call) == "mul"]
        return incoming * (_largest(factors, _rms) or 1)
    return incoming / 4 if is_a(call, "saturating") else 0.0


def _sensitivity(record: Record, inputs: list[TensorEntry]) -> float:
    """How much the op's slope on these inputs multiplies a relative error."""
    first = inputs[0]
    gain = 2.0 if is_a(record, "composite") else 1.0
    if is_a(record, "steep"):  # The maximum, because a mask's huge negative values say nothing of the slope.
        gain *= max(1, min(_rms(first), abs(first.max or 0)))
    if is_a(record, "attention") and len(inputs) > 2 and first.shape:
        gain *= max(1, _rms(first) * _rms(inputs[1]) * math.sqrt(first.shape[-1]) / 2)
    if is_a(record, "centring") and _rms(first):
        gain /= math.sqrt(max(1 - ((first.mean or 0) / _rms(first)) ** 2, 1e-12))
    # A summary does not show a channel whose mean is far above its spread.
    return gain * 4 if is_a(record, "centring by channel") else gain


def _pole(record: Record, call: Record, last: TensorEntry) -> float:
    """`last` is the call's last input that is a float."""
    if not (is_a(record, "pole") or (is_a(record, "pole in its slope") and record.phase != FORWARD)):
        return 1.0
    leads = last is call.inputs[0] and call.args and isinstance(call.args[0], TensorSlot)
    if is_a(call, "quotient") and leads and ".__r" not in call.function:  # It is divided by a number.
        return 1.0
    low, high = last.min or 0, last.max or 0
    has_one_sign = low * high > 0
    return max(1, _rms(last) / min(abs(low), abs(high)) if has_one_sign else _size(last))


def _rounding(record: Record, call: Record, result: TensorEntry) -> float:
    taken = [entry for entry in (*call.inputs, *record.grad_outputs) if entry and is_float(entry)]
    dtypes = [limits(entry.dtype) for entry in (*taken, *call.outputs, result)]
    epsilon = max(dtype.epsilon for dtype in dtypes)
    for setting, is_on in call.precision.items() if is_a(call, "product") else ():
        if is_on and setting != "autocast":  # What autocast did shows in the dtypes.
            epsilon = max(epsilon, limits("bfloat16").epsilon if "bf16" in setting else _TF32_EPSILON)
    # Sums are taken in float32 or better, in an order that each kernel picks.
    terms = [_size(entry) / max(_size(result), 1) for entry in taken]
    if is_a(call, "mixing"):
        terms += [length for entry in taken for length in entry.shape]
    summing = min(epsilon, FLOAT32_EPSILON) * (4 + math.sqrt(max(terms, default=0)))
    lost = max(dtype.least for dtype in dtypes) * math.sqrt(_size(result))
    underflow = lost / (result.norm or lost or 1)
    return epsilon + summing + (min(underflow, _WORST_UNDERFLOW) if record.phase == FORWARD else underflow)


def _largest(entries: Iterable[TensorEntry | None], measure: Callable[[TensorEntry], float]) -> float:
    return max((measure(entry) for entry in entries if entry), default=0.0)


def _size(entry: TensorEntry) -> int:
    return math.prod(entry.shape)


def _norm(entry: TensorEntry) -> float:
    return entry.norm or 0.0


def _rms(entry: TensorEntry) -> float:
    return _norm(entry) / math.sqrt(_size(entry) or 1)
