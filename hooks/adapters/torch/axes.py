"""Which axes of PyTorch's ops run together, so that a large call can be judged in blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.ops import families as ops
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.blocks import Axes, Labels
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.traits import Traits, plain_name


class _Unknown(Exception):
    """The call has a form that its op's rule does not cover."""


def axes_of(call: OpCall, traits: Traits) -> Axes | None:
    """Reads only the shapes of the floats among the inputs, and the values of the integers."""
    name = plain_name(call.op)
    is_elementwise = traits.pointwise and not traits.moves and not name.startswith("foreach")
    rule = _elementwise if is_elementwise else _RULES.get(name)
    if rule is None or "out" in call.template[1] or not all(array.size for array in call.inputs):
        return None
    try:
        axes = rule(call)
    except _Unknown:
        return None
    groups_fit = all(each % lengths[0] == 0 for lengths in axes.lengths.values() for each in lengths)
    repeats_fit = all(axes.inputs[one] == axes.inputs[other] for one, other in call.repeats.items())
    return axes if groups_fit and repeats_fit and call.inputs else None


def _axes(call: OpCall, inputs: Mapping[int, Labels], output: Labels, **facts: Any) -> Axes:
    """Labels are aligned with a tensor's last axes. An axis that is broadcast, or not named, is never cut."""
    shapes = [array.shape for array in call.inputs]
    labelled = []
    for position, shape in enumerate(shapes):
        labels = (*[None] * len(shape), *inputs.get(position, ()))[::-1]
        labelled.append(
            tuple(labels[n] if length > 1 else None for n, length in enumerate(shape[::-1]))[::-1]
        )
    return Axes(shapes, labelled, output, **facts)


def _tensor(call: OpCall, position: int, name: str, least_rank: int = 1) -> tuple[int, int]:
    """A parameter's position among the inputs, and its number of axes."""
    slot = call.argument(position, name)
    if not isinstance(slot, TensorSlot) or call.inputs[slot.index].ndim < least_rank:
        raise _Unknown
    return slot.index, call.inputs[slot.index].ndim


def _optional(call: OpCall, position: int, name: str, labels: Labels) -> dict[int, Labels]:
    slot = call.argument(position, name)
    return {slot.index: labels} if isinstance(slot, TensorSlot) else {}


def _numbered(count: int) -> Labels:
    return tuple(range(-count, 0))


def _elementwise(call: OpCall) -> Axes:
    labels = _numbered(max((array.ndim for array in call.inputs), default=0))
    return _axes(call, dict.fromkeys(range(len(call.inputs)), labels), labels)


def _cast(call: OpCall) -> Axes:
    if len(call.inputs) != 1:  # The other one only lends its dtype.
        raise _Unknown
    return _elementwise(call)


def _where(call: OpCall) -> Axes:
    if len(call.template[0]) + len(call.template[1]) != 3:
        raise _Unknown
    return _elementwise(call)


def _beside_dim(call: OpCall) -> Labels:
    """Those of the first input, with None for the axes that `dim` names."""
    _, rank = _tensor(call, 0, "input")
    dim = call.argument(1, "dim")
    named = dim if isinstance(dim, tuple | list) else [dim]
    if len(call.inputs) != 1 or not named or any(type(axis) is not int for axis in named):
        raise _Unknown
    return tuple(None if axis in named or axis + rank in named else axis for axis in range(-rank, 0))


def _along_dim(call: OpCall) -> Axes:
    labels = _beside_dim(call)
    return _axes(call, {0: labels}, labels)


def _reduction(call: OpCall) -> Axes:
    labels = _beside_dim(call)
    kept = labels if call.argument(2, "keepdim") else tuple(label for label in labels if label is not None)
    return _axes(call, {0: labels}, kept)


def _norm(call: OpCall) -> Axes:
    (source, rank), shape = _tensor(call, 0, "input"), call.argument(1, "normalized_shape")
    if not isinstance(shape, tuple | list):
        raise _Unknown
    labels = (*_numbered(rank - len(shape)), *[None] * len(shape))
    return _axes(call, {source: labels}, labels)


def _by_image(call: OpCall) -> Axes:
    """Of a batch of 2-D images."""
    source, rank = _tensor(call, 0, "input", 4)
    labels = ("image", *[None] * (rank - 1))
    return _axes(call, {source: labels}, labels)


def _batch_norm(call: OpCall) -> Axes:
    source, rank = _tensor(call, 0, "input", 2)
    labels = (None, "channel", *[None] * (rank - 2))
    return _axes(call, {**dict.fromkeys(range(len(call.inputs)), ("channel",)), source: labels}, labels)


def _linear(call: OpCall) -> Axes:
    (source, rank), (weight, _) = _tensor(call, 0, "input"), _tensor(call, 1, "weight", 2)
    rows = _numbered(rank - 1)
    inputs = {source: (*rows, "depth"), weight: ("column", "depth")}
    return _axes(
        call, inputs | _optional(call, 2, "bias", (*rows, "column")), (*rows, "column"), is_product=True
    )


def _product(call: OpCall) -> Axes:
    """The last two tensors are the factors, and one before them is added."""
    count = len(call.inputs)
    if count < 2 or len(call.template[0]) != count or call.function.endswith("__rmatmul__"):
        raise _Unknown
    (left, left_rank), (right, right_rank) = (_tensor(call, count - n, "", 2) for n in (2, 1))
    batch = _numbered(max(left_rank, right_rank) - 2)
    output = (*batch, "row", "column")
    inputs = {0: output, left: (*batch, "row", "depth"), right: (*batch, "depth", "column")}
    return _axes(call, inputs, output, is_product=True)


def _attention(call: OpCall) -> Axes:
    operands = [_tensor(call, position, name, 3) for position, name in enumerate(("query", "key", "value"))]
    if len({rank for _, rank in operands}) > 1:
        raise _Unknown
    (query, rank), (key, _), _ = operands
    labels = (*_numbered(rank - 2), None, None)
    inputs = {position: labels for position, _ in operands} | _optional(call, 3, "attn_mask", labels)
    return _axes(call, inputs, labels, work=max(call.inputs[key].shape[-2] / call.inputs[query].shape[-1], 1))


def _embedding(call: OpCall) -> Axes:
    if call.function != "torch.nn.functional.embedding" or call.argument(3, "max_norm") is not None:
        raise _Unknown
    (_, rank), (weight, _) = _tensor(call, 0, "input"), _tensor(call, 1, "weight", 2)
    return _axes(call, {weight: (None, "column")}, (*[None] * rank, "column"))


def _cross_entropy(call: OpCall) -> Axes:
    """Of rows of logits and their classes, with no weights."""
    (args, options), arrays = call.template, call.inputs
    is_plain = len(args) == len(arrays) == 2 and options.get("size_average") is options.get("reduce") is None
    if not is_plain or (arrays[0].ndim, arrays[1].ndim) != (2, 1) or arrays[1].dtype.kind not in "iu":
        raise _Unknown
    reduction = options.get("reduction", "mean")
    axes = _axes(call, {0: ("row", None), 1: ("row",)}, ("row",) if reduction == "none" else ())
    if reduction == "none":
        return axes
    counted = np.count_nonzero(arrays[1] != options.get("ignore_index", -100)) if reduction == "mean" else 1
    if not counted:
        raise _Unknown
    return replace(axes, summed=((args, {**options, "reduction": "sum"}), 1 / counted))


_RULES: dict[str, Callable[[OpCall], Axes]] = {
    name: rule
    for names, rule in (
        (f"{ops.CLAMPS} neg abs relu masked_fill copy clone contiguous", _elementwise),
        ("to to_copy type half bfloat16 float double", _cast),
        ("where", _where),
        ("softmax log_softmax safe_softmax cumsum cumprod logcumsumexp", _along_dim),
        ("sum nansum mean nanmean logsumexp", _reduction),
        ("layer_norm rms_norm", _norm),
        ("conv2d conv_transpose2d group_norm avg_pool2d adaptive_avg_pool2d", _by_image),
        ("batch_norm", _batch_norm),
        ("linear", _linear),
        ("matmul mm bmm addmm baddbmm", _product),
        ("scaled_dot_product_attention", _attention),
        ("embedding", _embedding),
        ("cross_entropy", _cross_entropy),
    )
    for name in names.split()
}
