"""How much an op may add to a difference that it is handed, judging by its tensors' summaries.

All errors are relative, in norm. A difference begins at an op whose results are further apart than this.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from opscope.client.comparison.distance import FLOAT32_EPSILON, limits
from opscope.client.comparison.side import common_name
from opscope.hooks.judge.op_table import RANDOM, UNINITIALISED, traits_of
from opscope.hooks.record import FORWARD, Entry, Record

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
    "casts": "to type type_as astype cast float double half bfloat16 cpu cuda contiguous clone detach",
    "mixes": "*norm* *softmax logsumexp var* std* cum* *fft*",
    "cancels": "add sub rsub subtract lerp addcmul addcdiv diff cross *softmax",
    "averages": "mean *avg_pool* *loss cross_entropy*",
    "centres": "layer_norm batch_norm group_norm instance_norm var* std*",
    "steep": "exp exp2 expm1 sin cos tan sinh cosh polar *softmax sigmoid tanh cross_entropy",
    "composite": "*attention* lstm* gru* rnn* *transformer*",
    "attention": "*attention*",
    "poles": "div true_divide reciprocal rsqrt log log2 log10 addcdiv atan2",
    "jumps": "round floor ceil trunc sign sgn frac fmod remainder floor_divide heaviside *quantize*"
    " unique* hist* *inv inverse *solve* svd* eig* *_svd *_eig* qr *_qr *det *cholesky*",
    "kinks": "*relu* threshold hard* clamp* clip abs *max *min max* min* *max_pool* *sort topk *median"
    " kthvalue l1_loss *shrink grid_sample",
}


@functools.lru_cache(maxsize=4096)
def _kinds(op: str) -> frozenset[str]:
    kinds = {kind for kind, row in _KINDS.items() if any(fnmatchcase(op, pattern) for pattern in row.split())}
    traits = traits_of(op)
    kinds |= {"product", "mixes"} if traits.engine else set()
    kinds |= {kind for kind, skip in (("random", RANDOM), ("unset", UNINITIALISED)) if traits.skip == skip}
    return frozenset(kinds - {"kinks"} if op.endswith("softmax") else kinds)


def is_a(record: Record, kind: str) -> bool:
    """A custom op or a module may hold any number of ops."""
    return kind in _kinds(common_name(record)) or (
        record.kind != "builtin" and kind in ("mixes", "composite")
    )


class Growth(NamedTuple):
    gain: float
    """What the op multiplies its inputs' errors and its own rounding by."""
    rounding: float


def growth(record: Record, call: Record, position: int, result: Entry) -> Growth:
    """For one result of `record`. `call` is its forward record, or itself if there is none."""
    taken = [entry for entry in (*call.inputs, *record.grad_outputs) if entry and is_float(entry)]
    norm = result.norm or math.inf
    gain = (
        _forward_gain(record, taken, result)
        if record.phase == FORWARD
        else _backward_gain(record, call, position, result)
    )
    if is_a(call, "composite"):
        gain *= 2
    if is_a(call, "steep") and taken:
        # A mask's huge negative values say nothing of the slope.
        gain *= max(1, min(_rms(taken[0]), abs(taken[0].max or 0)))
    if is_a(call, "attention") and len(taken) > 2:
        gain *= max(1, _rms(taken[0]) * _rms(taken[1]) * taken[0].shape[-1] ** 0.5 / 2)
    if is_a(call, "poles") and taken:
        gain *= _nearness_to_zero(taken[-1])
    if is_a(call, "centres") and taken and (rms := _rms(taken[0])):
        gain /= math.sqrt(max(1 - ((taken[0].mean or 0) / rms) ** 2, 1e-12))

    tensors = *taken, *call.outputs, result
    epsilon = max(limits(entry.dtype).epsilon for entry in tensors)
    if is_a(call, "product") and any(value for name, value in call.precision.items() if name != "autocast"):
        epsilon = max(epsilon, _TF32_EPSILON)
    # Sums are taken in float32 or better, in an order that each kernel picks.
    terms = max((_size(entry) / max(_size(result), 1) for entry in taken), default=0.0)
    if is_a(call, "mixes"):
        terms = max([terms, *(length for entry in taken for length in entry.shape)])
    summing = min(epsilon, FLOAT32_EPSILON) * (4 + math.sqrt(terms))
    underflow = max(limits(entry.dtype).least for entry in tensors) * math.sqrt(_size(result)) / norm
    if record.phase == FORWARD:
        underflow = min(underflow, _WORST_UNDERFLOW)
    return Growth(gain, epsilon + summing + underflow)


def flips(record: Record, call: Record, result: Entry, noise: float) -> float:
    """The error from elements that fall on either side of a step, if the call's inputs differ by `noise`."""
    if not noise:
        return 0.0
    if is_a(call, "jumps") or (not is_float(result) and any(map(is_float, call.inputs))):
        return math.inf
    if record.phase == FORWARD or not is_a(call, "kinks"):
        return 0.0
    gradients = [entry for entry in record.grad_outputs if entry]
    one_may_flip = noise * _size(result) > 1e-4
    largest = _largest(gradients, lambda entry: max(abs(entry.min or 0), abs(entry.max or 0)))
    share = 4 * math.sqrt(noise) * _largest(gradients, _norm) + 2 * largest
    return share / (result.norm or 1e-300) if one_may_flip else 0.0


def is_float(entry: Entry) -> bool:
    return limits(entry.dtype).epsilon > 0


def _forward_gain(record: Record, taken: list[Entry], result: Entry) -> float:
    """A result that is much smaller than what went into it keeps their absolute error."""
    if not taken:
        return 1.0
    scale, shrinkage = 0.0, _size(taken[0]) / max(_size(result), 1)
    if is_a(record, "product"):
        if len(taken) > 1 and not is_a(record, "attention"):
            left, right = sorted(taken, key=lambda entry: len(entry.shape) < 2)[:2]
            terms = (
                math.prod(right.shape[1:]) if "conv" in common_name(record) else math.prod(left.shape[-1:])
            )
            scale = _rms(left) * _rms(right) * math.sqrt(terms * _size(result))
    elif is_a(record, "averages"):
        scale = _rms(taken[0]) * math.sqrt(_size(result))
    elif is_a(record, "cancels") and not is_a(record, "steep"):
        scale = min(_largest(taken, _rms), _rms(taken[0]) * 2) * math.sqrt(_size(result))
    elif shrinkage > 1:
        scale = _rms(taken[0]) * math.sqrt(_size(result) * (shrinkage if "sum" in common_name(record) else 1))
    elif common_name(record).startswith("log"):
        scale = math.sqrt(_size(result))
    return _over(scale, result)


def _backward_gain(record: Record, call: Record, position: int, result: Entry) -> float:
    """A gradient that is much smaller than its terms, as a bias's often is, keeps their absolute error."""
    gradients = [entry for entry in record.grad_outputs if entry]
    scale = _largest(gradients, _norm)
    source = call.inputs[position] if position < len(call.inputs) else None
    if is_a(call, "mixes") and source and len(source.shape) > 1 and _rms(source):
        # A change of the input by some share of itself changes the output by about that share.
        slope = _largest(call.outputs, _rms)
        return _over(scale * (slope if is_a(call, "steep") else slope / _rms(source)), result)
    if is_a(call, "mixes") or _size(result) < _largest(gradients, _size):
        others = [entry for entry in call.inputs if entry is not source and common_name(call) == "mul"]
        return _over(scale * (_largest(others, _rms) or 1), result)
    if is_a(call, "averages") and len(call.inputs) > 1 and all(map(is_float, call.inputs)):
        return max(1.0, _rms(call.inputs[0]) / math.sqrt(_largest(call.outputs, _rms) or 1e-300))
    return 1.0


def _nearness_to_zero(entry: Entry) -> float:
    low, high = entry.min or 0, entry.max or 0
    if low * high > 0:
        return max(1.0, min(_rms(entry) / min(abs(low), abs(high)), 1e30))
    return float(_size(entry))


def _over(scale: float, result: Entry) -> float:
    return max(1.0, scale / result.norm) if result.norm else math.inf if scale else 1.0


def _largest(entries: Iterable[Entry], measure: Callable[[Entry], float]) -> float:
    return max(map(measure, entries), default=0.0)


def _size(entry: Entry) -> int:
    return math.prod(entry.shape)


def _norm(entry: Entry) -> float:
    return entry.norm or 0.0


def _rms(entry: Entry) -> float:
    return _norm(entry) / math.sqrt(_size(entry) or 1)
