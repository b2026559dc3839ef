"""What ops ask of their inputs without checking it. A call that breaks this has no right answer."""

from __future__ import annotations

import math

from opscope.hooks.ops import families
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.traits import plain_name, traits_of
from opscope.hooks.tensors.formats import limits_of

# Matrices that are regular, symmetric or the factors of another.
_MATRICES = frozenset(
    f"""{families.SOLVERS} cond eigvals eigvalsh geqrf householder_product ldl_factor ldl_factor_ex lstsq lu
    lu_factor lu_factor_ex matrix_exp matrix_power matrix_rank ormqr pca_lowrank svd_lowrank
    """.split()
)
# Sorted boundaries, lengths or pivots that fit, lists of labels, draws, or results of a forward pass.
_RELATED = frozenset(
    """bucketize searchsorted histogram histogramdd segment_reduce ctc_loss softmax_backward_data
    max_pool2d_with_indices_backward native_dropout_backward unsafe_masked_index
    unsafe_masked_index_put_accumulate lu_unpack multilabel_margin_loss fractional_max_pool2d
    fractional_max_pool3d""".split()  # noqa: SIM905
)
# Indices that name no element twice.
_DISTINCT_INDICES = frozenset(
    f"scatter put index_put index_copy setitem {families.in_any_rank('max_unpool{}d')}".split()
)
# By position: coordinates, and the arguments of functions whose domain or cost depends on their size.
_BOUNDED = {
    **dict.fromkeys(families.GRID_SAMPLES.split(), (1,)),
    **dict.fromkeys(("polygamma", "zeta", "mvlgamma"), (0, 1)),
}
_HIGHEST_ORDER = 4
"""A norm takes powers of its terms, which overflow on any device long before a higher norm does."""


def values_may_change(call: OpCall, position: int) -> bool:
    op = plain_name(call.op)
    if op in _DISTINCT_INDICES:
        # An unpooling's indices do repeat, and it relies on their values being equal.
        return bool(limits_of(call.inputs[position].dtype)) and not op.startswith("max_unpool")
    return op not in _MATRICES and op not in _RELATED


def range_may_change(call: OpCall, position: int) -> bool:
    """Whether the input may take values far from its own."""
    op = plain_name(call.op)
    if position in _BOUNDED.get(op, ()) or "polynomial" in op:
        return False
    orders = (abs(leaf) for leaf in leaves(call.template) if type(leaf) in (int, float))
    if traits_of(op).root_of_squares and any(_HIGHEST_ORDER < order < math.inf for order in orders):
        return False
    return values_may_change(call, position)


def may_be_broadcast(call: OpCall, position: int) -> bool:
    """`stft` shares a gradient evenly among the elements that have one address. Only their sum counts."""
    return position not in call.changes and call.op != "stft" and values_may_change(call, position)


def slices_may_repeat(call: OpCall, position: int, axis: int) -> bool:
    """Whether the axis may be made longer with copies of its own slices."""
    if plain_name(call.op) in _MATRICES:
        return axis < call.inputs[0].ndim - 2
    return values_may_change(call, position)


def stays_on_host(call: OpCall, position: int) -> bool:
    return position in call.on_host or (call.op == "tensor_split" and position == 1)
