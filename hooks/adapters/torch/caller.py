"""What PyTorch's functions take, and calling them from a case table."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch

from opscope.hooks.frameworks.caller import (
    Caller,
    NoBackward,
    NotInstalled,
    Parameter,
    Signature,
    Takes,
    agreed_names,
)
from opscope.hooks.ops.arguments import Constant

_TAKES: dict[str, Takes] = {
    "Tensor": "tensor",
    "List[Tensor]": "tensors",
    "List[Optional[Tensor]]": "tensors",
    "ScalarType": "dtype",
    "number": "number",
    "float": "number",
    "int": "number",
}
_ALIASES = {"self": ("input",), "size": ("shape", "sizes"), "repeats": ("sizes",), "dims": ("dim",)}
_INDEXING = ("torch.Tensor.__getitem__", "torch.Tensor.__setitem__")
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_OUT = Parameter("out", "other", required=False, passed="by name")
_NO_DERIVATIVE = re.compile("derivative for .* is not implemented|no autograd formula was registered")


class _Tracked(torch.autograd.Function):
    """Puts a tensor in the graph as neither a leaf nor a view, so that an op may change it in place."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


class TorchCaller(Caller):
    def load(self, name: str) -> None:
        if not name.startswith("torch.ops."):
            return
        library, op, *_ = *name.split(".")[2:], ""
        if not hasattr(getattr(torch.ops, library), op) and not _has_ops(library):
            # A library usually registers its ops when the package of the same name is imported.
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(library)
            if not _has_ops(library):
                raise NotInstalled(f"the op library torch.ops.{library} is not installed")

    def op_name(self, name: str) -> str:
        """`add` for `torch.add`, `torch.Tensor.add` and `torch.ops.aten.add.Tensor`."""
        return name.split(".")[:4][-1] if name.startswith("torch.ops.") else super().op_name(name)

    def is_builtin(self, name: str) -> bool:
        return name.startswith("torch.ops.aten.") or not name.startswith("torch.ops.")

    def lacks_kernel(self, error: Exception) -> bool:
        # A kernel that refuses one dtype is there, and the row is at fault.
        return isinstance(error, NotImplementedError) and "not implemented for '" not in str(error)

    def signatures(self, name: str, function: Callable[..., Any]) -> Sequence[Signature]:
        if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            found = _registered(function)
        else:
            found = list(super().signatures(name, function))
            if all(signature and signature[0].passed == "spread" for signature in found):
                found += _built_in(getattr(function, "__name__", self.op_name(name)))
        return [
            tuple(p if _differentiable(name, p.name) else replace(p, differentiable=False) for p in signature)
            for signature in found
        ]

    def parameter_names(self, name: str, function: Callable[..., Any]) -> tuple[str, ...]:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            takes_context = owner.setup_context is torch.autograd.Function.setup_context
            return super().parameter_names(name, owner.forward)[takes_context:]
        if name in _INDEXING:
            return "input", "index", "value"
        signatures = self.signatures(name, function)
        if not name.startswith("torch.Tensor."):
            return agreed_names(signatures)
        # A schema need not have a method's own tensor first: that of `where` has it second.
        others = [tuple(p for p in each if p.name not in ("self", "input")) for each in signatures]
        return "input", *agreed_names(others)

    def meaning(self, text: str, parameter: Parameter) -> Any:
        if parameter.name == "reduction" and parameter.takes == "number":
            return _REDUCTIONS.get(text, text)
        if text.startswith("torch.") or parameter.name in ("memory_format", "layout"):
            name = text.removeprefix("torch.")
            if isinstance(found := vars(torch).get(name), torch.memory_format | torch.layout):
                return Constant(type(found).__name__, name)
        return text

    def resolve(self, constant: Constant) -> Any:
        return vars(torch)[constant.name]

    def seed(self, seed: int) -> None:
        # Not `torch.manual_seed`, which formats a stack trace for each back end that has not started.
        torch.default_generator.manual_seed(seed)
        if torch.accelerator.is_available():
            torch.get_device_module().manual_seed_all(seed)

    def view(self, storage: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        # Memory that is NumPy's cannot grow, as an `out=` tensor may have to.
        fixed = storage.is_cpu and not storage.untyped_storage().resizable()
        return (storage.clone() if fixed else storage).as_strided(shape, strides, offset)

    def gradients(
        self,
        forward: Callable[[list[Any]], list[Any]],
        tensors: list[Any],
        wanted: Sequence[bool],
        weigh: Callable[[int, Any], Any],
    ) -> list[Any]:
        track: Any = _Tracked.apply
        anchor = torch.zeros((), requires_grad=True)
        tracked = [track(anchor, [t]) if want else t for t, want in zip(tensors, wanted, strict=True)]
        edges = [torch.autograd.graph.get_gradient_edge(tensor) for tensor in compress(tracked, wanted)]
        try:
            ends = {n: output for n, output in enumerate(forward(tracked)) if output.requires_grad}
            if not ends:
                raise NoBackward("no output has a gradient")
            weights = [weigh(*end) for end in ends.items()]
            found = iter(torch.autograd.grad(list(ends.values()), edges, weights, allow_unused=True))
        except RuntimeError as error:
            if _NO_DERIVATIVE.search(str(error)):
                raise NoBackward(str(error).splitlines()[0]) from error
            raise
        return [next(found) if want else None for want in wanted]


def _has_ops(library: str) -> bool:
    return any(op.startswith(f"{library}::") for op in torch._C._dispatch_get_all_op_names())


def _differentiable(function: str, parameter: str) -> bool:
    weighs_a_loss = parameter.endswith("weight") and re.search("loss|cross_entropy", function)
    return not (parameter.startswith("running_") or weighs_a_loss)


def _registered(function: Any) -> list[Signature]:
    """The overloads of an op of `torch.ops`."""
    if isinstance(function, torch._ops.OpOverload):
        schemas = [function._schema]
    else:
        schemas = torch._C._jit_get_schemas_for_operator(function._qualified_op_name)
    return [tuple(_parameter(argument, True) for argument in schema.arguments) for schema in schemas]


@functools.cache
def _built_in(name: str) -> list[Signature]:
    """The overloads behind a function that has no Python signature. One `out` stands for those that write."""
    return [
        (*(_parameter(argument, False) for argument in schema.arguments), _OUT)
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        if not any(argument.is_out for argument in schema.arguments)
    ]


def _parameter(argument: Any, as_registered: bool) -> Parameter:
    kind = re.sub(r"^Optional\[(.*)\]$", r"\1", str(argument.real_type))
    name, aliases = argument.name, _ALIASES.get(argument.name, ())
    if name == "self" and not as_registered:
        name, aliases = "input", ("self",)
    # Python's functions default to None wherever the schema allows it.
    optional = argument.has_default_value() or (kind != str(argument.real_type) and not as_registered)
    passed: Any = "by name" if argument.kwarg_only else "either"
    return Parameter(name, _TAKES.get(kind, "other"), not optional, passed, aliases)


ADAPTER = TorchCaller()
