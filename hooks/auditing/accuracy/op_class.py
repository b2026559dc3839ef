"""The class of a call, which decides the bound on its error, and how many terms it sums."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import replace

from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import Setting, Traits


class OpClass(enum.Enum):
    MOVE = "move"
    """Its results are its inputs' own elements: exact, or rounded to nearest by a cast."""
    POINTWISE = "pointwise"
    """One function of a few elements: within some ulps."""
    SUM = "sum"
    """Sums of products: within what rounding their partial sums explains."""
    COMPOSITE = "composite"
    """Anything else: within what its measured sensitivity to rounding explains."""


def refined(call: OpCall, traits: Traits) -> Traits:
    """The traits of one call, where its arguments decide them."""

    def holds(setting: Setting) -> bool:
        return call.argument(setting.position, setting.name) in setting.values

    if traits.moves_if and holds(traits.moves_if):
        return replace(traits, moves=True, gathers=True, pointwise=True)
    if traits.elementary_if and not holds(traits.elementary_if):
        return replace(traits, elementary=False, multilinear=False)
    return traits


def class_of(call: OpCall, traits: Traits) -> OpClass:
    if any(array.dtype.kind == "c" for array in call.inputs) and not traits.multilinear:
        return OpClass.COMPOSITE  # Even `abs` is a formula then.
    if traits.moves or traits.ties:
        adds_up = call.backward and (traits.gathers or traits.ties or call.repeats)
        return OpClass.SUM if adds_up else OpClass.MOVE
    if traits.elementary and not call.backward:
        return OpClass.POINTWISE
    is_sum = traits.multilinear and not (traits.chains and len(call.inputs) > 2)
    return OpClass.SUM if is_sum else OpClass.COMPOSITE


def normalises_one_element(call: OpCall) -> bool:
    """Whether each mean that a norm takes away is that of a single element."""
    shape, extent = call.inputs[0].shape, call.argument(1, "normalized_shape")
    if "native_batch_norm" in call.op:
        trains = any(each is True for each in call.template[0])
        return trains and math.prod(shape) == shape[1]
    if call.op.endswith("layer_norm"):
        return isinstance(extent, Sequence) and math.prod(extent) == 1
    return call.op == "group_norm" and extent == math.prod(shape[1:])


def sources_of(call: OpCall) -> list[Array]:
    """The arrays that flow into the results: the inputs, or in a backward call the gradients."""
    return [array for array in call.grad_outputs or () if array is not None] or call.inputs


def terms_of(call: OpCall, traits: Traits, result: Array) -> float:
    """About how many terms are summed into one element of `result`, at most. 0 if none are."""
    scatters = traits.gathers if call.backward else traits.scatters
    indices = [
        array.size for array in call.inputs if scatters and array.dtype.kind in "iu"
    ]  # All may be equal.
    if traits.pointwise and not indices and all(array.size <= result.size for array in sources_of(call)):
        return 0
    if traits.per_channel and call.inputs[0].ndim > 1:
        return call.inputs[0].size / int(call.inputs[0].shape[1])
    arrays = (*call.inputs, *sources_of(call))
    terms: float = max([1, *indices, *(max([*array.shape, array.size / result.size]) for array in arrays)])
    if traits.convolves and len(call.inputs) > 1:
        weight = call.inputs[1]
        if call.backward and result.shape == weight.shape:  # One term for each place of the filter.
            return max(array.size for array in arrays) / int(weight.shape[0])
        return max(terms, math.prod(weight.shape[1:]))
    return terms
