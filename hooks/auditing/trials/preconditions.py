"""What ops ask of their inputs without checking it. A call that breaks this has no right answer."""

from __future__ import annotations

from opscope.hooks.ops import families
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.traits import plain_name
from opscope.hooks.tensors.formats import limits_of

# Matrices that are regular, symmetric or the factors of another.
_MATRICES = frozenset(
    f"""{families.SOLVERS} cond eigvals eigvalsh geqrf householder_product ldl_factor ldl_factor_ex lstsq lu
    lu_factor lu_factor_ex lu_unpack matrix_exp matrix_power matrix_rank ormqr pca_lowrank svd_lowrank
    """.split()
)
# Sorted boundaries, lengths that fit, or results of the forward pass that the op is the backward of.
_RELATED = frozenset(
    """bucketize searchsorted histogram histogramdd segment_reduce ctc_loss softmax_backward_data
    max_pool2d_with_indices_backward native_dropout_backward unsafe_masked_index
    unsafe_masked_index_put_accumulate""".split()  # noqa: SIM905
)
# Indices that name no element twice.
_DISTINCT_INDICES = frozenset(
    f"scatter put index_put index_copy setitem {families.in_any_rank('max_unpool{}d')}".split()
)


def values_may_change(call: OpCall, position: int) -> bool:
    op = plain_name(call.op)
    if op in _DISTINCT_INDICES:
        # An unpooling's indices do repeat, and it relies on their values being equal.
        return bool(limits_of(call.inputs[position].dtype)) and not op.startswith("max_unpool")
    return op not in _MATRICES and op not in _RELATED


def slices_may_repeat(call: OpCall, position: int, axis: int) -> bool:
    """Whether the axis may be made longer with copies of its own slices."""
    if plain_name(call.op) in _MATRICES:
        return axis < call.inputs[0].ndim - 2
    return values_may_change(call, position)


def stays_on_host(call: OpCall, position: int) -> bool:
    return position in call.on_host or (call.op == "tensor_split" and position == 1)
