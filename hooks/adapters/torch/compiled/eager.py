"""Runs a graph eagerly, node by node, and notes what a float64 replay and a search must know of each node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.compiled.draws import Draw, draws_of, may_draw
from opscope.hooks.adapters.torch.compiled.graph import CALLS, function_of, op_of
from opscope.hooks.adapters.torch.compiled.inputs import span_of, storage_of, tensors_in
from opscope.hooks.ops.traits import traits_of


class Facts(NamedTuple):
    """Of one node, as it ran."""

    op: str
    dtypes: tuple[torch.dtype, ...]
    """Of each tensor in its value."""
    shapes: tuple[tuple[int, ...], ...]
    is_container: bool
    """Whether its value is a tuple or a list."""
    aliases: bool = False
    """Whether its value shares memory with an argument."""
    writes: frozenset[str] = frozenset()
    """The nodes whose values it wrote to."""
    draws: int = 0


class EagerRun(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, devices: Sequence[torch.device]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.facts: dict[str, Facts] = {}
        self.draws: list[Draw] = []
        self.loose_aliases: set[int] = set()
        """The storages of tensors that an op passed on as they were, where it could as well have copied."""
        self.around: Callable[[fx.Node], AbstractContextManager[object]] = contextlib.nullcontext
        """Entered for each node's own call."""
        self.changed_inputs: list[int] = []
        """The positions of those whose memory was written to."""
        self._written: set[int] = set()
        self._devices = devices

    def run(self, *args: Any, **_: Any) -> Any:
        inputs = tensors_in(args)
        with kept_state(self._devices):
            result = super().run(*args)
        self.changed_inputs = [n for n, tensor in enumerate(inputs) if storage_of(tensor) in self._written]
        return result

    def run_node(self, n: fx.Node) -> Any:
        if n.op not in CALLS:
            value = super().run_node(n)
            self.facts[n.name] = _facts("", value)
            return value
        op = op_of(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        taken = {node.name: tensors_in(self.env[node]) for node in n.all_input_nodes}
        versions = {name: _versions(tensors) for name, tensors in taken.items()}
        declared = set(map(id, op.writes(args, kwargs))) if op.writes else set()
        state = random_state(self._devices) if may_draw(n, op) else None
        with self.around(n):
            value = function_of(n)(*args, **kwargs)
        draws = []
        if state and not all(map(torch.equal, state, random_state(self._devices))):
            self.draws += (draws := draws_of(n, args, kwargs))
        given = tensors_in(value)
        shared = set(map(storage_of, given)) & {
            storage_of(each) for tensors in taken.values() for each in tensors
        }
        if traits_of(op.name).random:
            self.loose_aliases |= shared
        writes = frozenset(
            name
            for name, tensors in taken.items()
            if _versions(tensors) != versions[name] or not declared.isdisjoint(map(id, tensors))
        )
        self._written.update(storage_of(tensor) for name in writes for tensor in taken[name])
        self.facts[n.name] = _facts(op.name, value)._replace(
            aliases=bool(shared), writes=writes, draws=len(draws)
        )
        return value


def _facts(op: str, value: Any) -> Facts:
    tensors = tensors_in(value)
    dtypes, shapes = tuple(each.dtype for each in tensors), tuple(tuple(each.shape) for each in tensors)
    return Facts(op, dtypes, shapes, isinstance(value, tuple | list))


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [each._version for each in tensors if not each.is_inference()]


def random_state(devices: Sequence[torch.device]) -> list[torch.Tensor]:
    """Of the CPU, then of each of the `devices`, which are all accelerators."""
    return [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)]


def set_random_state(devices: Sequence[torch.device], state: Sequence[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    for device, each in zip(devices, state[1:], strict=True):
        torch.get_device_module(device).set_rng_state(each, device)


@contextlib.contextmanager
def kept_state(devices: Sequence[torch.device]) -> Iterator[None]:
    """Puts back what a graph may leave changed: the random state, and after a graph break its modes."""
    state = random_state(devices)
    with contextlib.ExitStack() as stack:
        stack.callback(set_random_state, devices, state)
        stack.enter_context(internals.leaving_transforms())
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        for kind in {"cpu", *(device.type for device in devices)}:
            if torch.amp.is_autocast_available(kind):
                stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
                stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
        yield


class Signature(NamedTuple):
    """What a call's results are, apart from their values."""

    dtypes: list[torch.dtype]
    requires_grad: list[bool]
    shared: dict[tuple[str, str], int]
    """Each result with each input or earlier result whose memory it overlaps, and that storage."""

    @classmethod
    def of(cls, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Signature:
        earlier: dict[int, list[tuple[str, range]]] = {}
        shared = {}
        for role, tensors in (("input", inputs), ("output", outputs)):
            for position, tensor in enumerate(tensors):
                name, storage, own = f"{role} {position}", storage_of(tensor), _bytes_of(tensor)
                for other, theirs in earlier.setdefault(storage, []):
                    if role == "output" and max(own.start, theirs.start) < min(own.stop, theirs.stop):
                        shared[name, other] = storage
                earlier[storage].append((name, own))
        return cls([each.dtype for each in outputs], [each.requires_grad for each in outputs], shared)

    def difference(self, eager: Signature, loose: set[int]) -> str:
        """The first way in which it is not as in eager execution. `loose` is as `EagerRun.loose_aliases`."""
        for position, (dtype, expected) in enumerate(zip(self.dtypes, eager.dtypes, strict=False)):
            if dtype != expected:
                return f"output {position} is {dtype}, and {expected} in eager execution"
            if eager.requires_grad[position] and not self.requires_grad[position]:
                return f"output {position} takes no gradient, and does in eager execution"
        for result, other in self.shared.keys() - eager.shared.keys():
            return f"{result} shares memory with {other}, and does not in eager execution"
        for result, other in eager.shared.keys() - self.shared.keys():
            if other.startswith("input") and eager.shared[result, other] not in loose:
                return f"{result} shares no memory with {other}, and does in eager execution"
        return ""


def _bytes_of(tensor: torch.Tensor) -> range:
    if tensor.layout is not torch.strided:
        return range(0)
    start = int(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + span_of(tensor.shape, tensor.stride())) * tensor.itemsize)
