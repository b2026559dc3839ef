"""Turns a row's tensors and attributes into the arguments of a call.

A table lists tensors in the order of the function's tensor parameters, and the rest by name. That is not
yet a call: in `gather(input, dim, index)`, an attribute stands between two tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from opscope.hooks.frameworks.caller import Caller, Parameter, Signature
from opscope.hooks.ops.arguments import Constant, TensorSlot, leaves
from opscope.worker.cases.case import dtype_named

Operand = TensorSlot | list[TensorSlot | None] | None

_OUT = "out"


@dataclass(slots=True)
class Binding:
    """A call's template, as in `opscope.hooks.ops.arguments`."""

    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    constants: list[int] = field(default_factory=list)
    """The positions of the tensors that the function has no gradient for."""
    takes_device: bool = False

    @property
    def template(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(self.args), self.kwargs


def bind(
    caller: Caller,
    signatures: Sequence[Signature],
    operands: Sequence[Operand],
    outs: Sequence[int],
    attributes: Mapping[str, Any],
) -> Binding | None:
    """By the first signature that fits, if one does. `outs` says which operands are written to."""
    for gather in (False, True):
        for signature in signatures:
            inputs, named = list(operands), dict(attributes)
            if outs and any(parameter.name == _OUT for parameter in signature):
                inputs, named[_OUT] = _split(operands, outs)
            if binding := _fit(caller, signature, inputs, named, gather):
                return binding
    return None


def bind_blindly(
    caller: Caller, operands: Sequence[Operand], outs: Sequence[int], attributes: Mapping[str, Any]
) -> Binding:
    """Tensors by position and attributes by name. If that is wrong, the function says why."""
    inputs, written = _split(operands, outs)
    kwargs = {name: _convert(caller, Parameter(name), value) for name, value in attributes.items()}
    return Binding(inputs, {**kwargs, _OUT: written} if outs else kwargs)


def positions_in(template: Any) -> list[int]:
    return [leaf.index for leaf in leaves(template) if isinstance(leaf, TensorSlot)]


def _split(operands: Sequence[Operand], outs: Sequence[int]) -> tuple[list[Operand], Any]:
    written = tuple(operands[index] for index in outs)
    inputs = [operand for index, operand in enumerate(operands) if index not in outs]
    return inputs, written[0] if len(written) == 1 else written


def _fit(
    caller: Caller, signature: Signature, inputs: list[Operand], named: dict[str, Any], gather: bool
) -> Binding | None:
    """Uses up `inputs` and `named`. With `gather`, single tensors may make up a list."""
    binding = Binding()
    by_position = True
    for parameter in signature:
        value: Any
        if parameter.passed == "spread":
            if inputs and not by_position:
                return None
            binding.args += inputs
            inputs.clear()
            continue
        if keys := [key for key in (parameter.name, *parameter.aliases) if key in named]:
            value = _convert(caller, parameter, named.pop(keys[0]))
            by_position &= parameter.required or parameter.passed == "by position"
        elif inputs and _accepts(parameter, inputs[0]):
            value = inputs.pop(0)
        elif inputs and gather and parameter.takes == "tensors":
            value = []
            while inputs and isinstance(inputs[0], TensorSlot):
                value.append(inputs.pop(0))
        elif parameter.required:
            return None
        else:
            binding.takes_device |= parameter.name == "device"
            by_position = False
            continue
        if not parameter.differentiable:
            binding.constants += positions_in(value)
        if by_position and parameter.passed != "by name":
            binding.args.append(value)
        else:
            binding.kwargs[parameter.name] = value
    return None if named or any(inputs) else binding


def _accepts(parameter: Parameter, operand: Operand) -> bool:
    if parameter.takes == "unknown":
        return True
    if operand is None:
        return parameter.takes in ("tensor", "tensors")
    return parameter.takes == ("tensors" if isinstance(operand, list) else "tensor")


def _convert(caller: Caller, parameter: Parameter, value: Any) -> Any:
    """A table spells dtypes and memory formats as strings, and sometimes numbers too."""
    if not isinstance(value, str):
        return value
    if value == "None":
        return None
    wants_dtype = parameter.takes == "dtype" or parameter.name.endswith("dtype") or "." in value
    if wants_dtype and (name := dtype_named(value)):
        return Constant("dtype", name)
    if parameter.takes in ("number", "tensor"):
        for read in (int, float, lambda ratio: float(Fraction(ratio))):
            with contextlib.suppress(ValueError, ZeroDivisionError):
                return read(value)
    return caller.meaning(value, parameter)
