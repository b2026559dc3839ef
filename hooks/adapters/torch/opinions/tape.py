"""Records the ATen ops of a forward, so that autograd can differentiate it in the reference process."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from opscope.hooks.adapters.torch.replay_modes import PlainMode
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.auditing.gaps import COLLECTIVE
from opscope.hooks.frameworks.opinions import Tape
from opscope.hooks.frameworks.replayer import NoReference
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.traits import RANDOM, plain_name, traits_of

_MOST_STEPS = 10_000
_MOST_CONSTANT_BYTES = 256 << 20
_NARROW = (torch.float16, torch.bfloat16)
_BELOW_PYTHON = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class _Value:
    """A tensor of the tape: an input, a constant or a result, numbered in the order of their appearance."""

    number: int


@dataclass(frozen=True, slots=True)
class _Step:
    op: str
    arguments: Any
    results: list[int]


class AtenTape(Tape):
    def __init__(self) -> None:
        self.narrow_dtypes, self.engine, self.rounds = set(), "", False
        self.steps: list[_Step] = []
        self.constants: dict[int, tuple[Array, str]] = {}
        """Each with its device."""
        self.outputs: list[int] = []

    def __call__(self, *tensors: Any) -> list[Any]:
        wide = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
        # A forward may overwrite what autograd would need, since it never expected to be differentiated.
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.detach().clone(), lambda kept: kept
        ):
            return self.play([tensor.clone() for tensor in tensors], on_cpu=True, wide=wide)

    def play(self, tensors: Sequence[Any], on_cpu: bool = False, wide: bool = False) -> list[Any]:
        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, _Value):
                return values[leaf.number]
            if on_cpu and isinstance(leaf, torch.device):
                return torch.device("cpu")
            if wide and isinstance(leaf, torch.dtype) and (leaf.is_floating_point or leaf.is_complex):
                return torch.complex128 if leaf.is_complex else torch.float64
            return leaf

        values = dict(enumerate(tensors))
        for number, (array, device) in self.constants.items():
            constant = TENSORS.from_numpy(array)
            values[number] = constant.to("cpu" if on_cpu else device, resolve(constant.dtype), copy=True)
        for step in self.steps:
            args, kwargs = tree_map(resolve, step.arguments)
            results = _tensors_in(pkgutil.resolve_name(f"torch:ops.{step.op}")(*args, **kwargs))
            values.update(zip(step.results, results, strict=True))
        return [values[number] for number in self.outputs]


class Taping(PlainMode):
    """Goes into registered ops, down to ATen's. What it cannot see becomes a constant."""

    def __init__(self, inputs: Sequence[torch.Tensor], differentiable: Sequence[int]) -> None:
        super().__init__()
        self._tape: AtenTape | None = AtenTape()
        self._numbers = WeakIdKeyDictionary({tensor: n for n, tensor in reversed([*enumerate(inputs)])})
        self._count, self._constant_bytes = len(inputs), 0
        self._varying = set(differentiable)

    def finish(self, outputs: Sequence[torch.Tensor]) -> AtenTape | None:
        if (tape := self._tape) is None or not all(output in self._numbers for output in outputs):
            return None
        tape.outputs = [self._numbers[output] for output in outputs]
        return tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise NoReference(COLLECTIVE, "its forward communicates, so it cannot be run again alone")
        tensors = _tensors_in((args, kwargs))
        with self:
            if func.namespace != "aten" and tensors:
                return func.redispatch(_backend_keys(tensors), *args, **kwargs)
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if self._tape is None:
            return func(*args, **kwargs)
        arguments = tree_map(self._placeholder, (args, kwargs))
        result = func(*args, **kwargs)
        self._record(func, arguments, _tensors_in(result))
        return result

    def _record(self, func: Any, arguments: Any, results: list[torch.Tensor]) -> None:
        name, tape = func.overloadpacket.__name__, self._tape
        if tape is None or func is aten.view.dtype or len(tape.steps) > _MOST_STEPS:
            self._tape = None  # Bits mean something else in float64.
            return
        if traits_of(name).skip == RANDOM:  # What was drawn is a constant.
            drawn = [self._constant(result) for result in results]
            if not func._schema.is_mutable:
                return
            func, arguments = aten.copy_.default, ((arguments[0][0], drawn[0]), {})
        elif plain_name(name) == "detach":  # The hand-written backward covers what the forward detaches.
            func = aten.alias.default
        elif not results and not func._schema.is_mutable:
            return
        numbers = [self._numbered(result) for result in results]
        tape.steps.append(_Step(str(func), arguments, numbers))
        tape.engine = tape.engine or traits_of(name).engine
        tape.narrow_dtypes.update(str(r.dtype).removeprefix("torch.") for r in results if r.dtype in _NARROW)
        if any(isinstance(leaf, _Value) and leaf.number in self._varying for leaf in tree_leaves(arguments)):
            self._varying.update(numbers)
            to_float8 = any(result.is_floating_point() and result.itemsize == 1 for result in results)
            tape.rounds |= to_float8 or plain_name(name) == "round" or name.startswith("fake_quantize")

    def _placeholder(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return _Value(self._numbers[leaf]) if leaf in self._numbers else self._constant(leaf)

    def _constant(self, tensor: torch.Tensor) -> _Value:
        number = self._numbered(tensor)
        dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
        self._constant_bytes += tensor.nbytes if dense else 0
        if self._tape and dense and self._constant_bytes <= _MOST_CONSTANT_BYTES:
            self._tape.constants[number] = TENSORS.copy_to_numpy(tensor), str(tensor.device)
        else:
            self._tape = None
        return _Value(number)

    def _numbered(self, tensor: torch.Tensor) -> int:
        self._numbers[tensor] = self._count
        self._count += 1
        return self._count - 1


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _backend_keys(tensors: list[torch.Tensor]) -> Any:
    keys = torch._C._dispatch_keys(tensors[0])
    for tensor in tensors[1:]:
        keys |= torch._C._dispatch_keys(tensor)
    return keys & _BELOW_PYTHON
