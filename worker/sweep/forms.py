"""The other calls that a forward call stands for: in place, with `out=`, and its backward pass."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.trials.layouts import Strides, as_seen_through
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.samples import Samples
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import traits_of
from opscope.hooks.tensors.formats import limits_of
from opscope.hooks.tensors.guards import GUARD, contiguous_strides, pattern
from opscope.worker.sweep.case import Case, Form


def in_form(case: Case, returned: Results) -> OpCall | None:
    """The case's call, made to write what it would have `returned`. None if it has no such form."""
    call, outputs = case.call, [output for output in returned.outputs if output is not None]
    if call.changes or not outputs:
        return None
    if case.form is Form.IN_PLACE:
        fits = [(each.shape, each.dtype) for each in outputs] == [
            (call.inputs[0].shape, call.inputs[0].dtype)
        ]
        return adapter(call.framework, Samples).in_place(call) if fits else None
    if not adapter(call.framework, Samples).takes_out(call):
        return None
    positions = range(len(call.inputs), len(call.inputs) + len(outputs))
    slots = tuple(TensorSlot(position, call.framework) for position in positions)
    args, kwargs = call.template
    return replace(
        call,
        template=(args, {**kwargs, "out": slots if len(slots) > 1 else slots[0]}),
        inputs=[*call.inputs, *(pattern(output.shape, output.dtype) for output in outputs)],
        strides=[*call.strides, *(_strides(case, output) for output in outputs)],
        offsets={**call.offsets, **dict.fromkeys(positions, GUARD)},
        changes=tuple(positions),
    )


def as_returned(case: Case, call: OpCall, got: Results) -> tuple[OpCall, Results]:
    """What the judge is given. Its replay returns its results, and so cannot share a fault of the form."""
    if case.form is Form.RETURNED:
        return call, got
    plain = replace(case.call, output_dtypes=call.output_dtypes, precision=call.precision, device=call.device)
    return plain, Results([got.changed[position] for position in call.changes])


def backward_of(case: Case, call: OpCall, got: Results) -> OpCall | None:
    """None if nothing has a gradient."""
    if not any(call.requires_grad):
        return None
    random = np.random.default_rng(0)
    gradients: list[Array | None] = []
    layouts: list[Strides | None] = []
    for position, output in enumerate(got.outputs):
        if output is None or not limits_of(output.dtype):
            gradients.append(None)
            layouts.append(None)
            continue
        recorded = call.grad_strides[position] if position < len(call.grad_strides) else None
        strides = recorded if recorded and len(recorded) == output.ndim else _strides(case, output)
        real, imaginary = random.uniform(-2, 2, (2, *output.shape))
        values = real + 1j * imaginary if output.dtype.kind == "c" else real
        values *= _has_gradient(call, position, output)
        gradients.append(as_seen_through(np.asarray(values), strides).astype(output.dtype))
        layouts.append(strides)
    return replace(call, grad_outputs=gradients, grad_strides=layouts)


def _has_gradient(call: OpCall, position: int, output: Array) -> bool:
    """Workspace has none, and nor have complex vectors that are right in any phase."""
    traits = traits_of(call.op)
    are_vectors = position in traits.loose and output.ndim == call.inputs[0].ndim
    return position not in traits.ignored and not (are_vectors and output.dtype.kind == "c")


def _strides(case: Case, like: Array) -> Strides:
    return (case.layout and case.layout(like.shape)) or contiguous_strides(like.shape)
