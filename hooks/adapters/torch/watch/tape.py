"""The calls that a program makes outside any module, with what is needed to make them again.

A call keeps no tensor of the autograd graph: it names the call that gave it. It keeps the other tensors, such
as the batch, by value. So the calls live as the graph does, and hold no more than its inputs.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opscope.hooks.adapters.torch.opinions.state import RandomState
from opscope.hooks.adapters.torch.watch.contents import dense, mapped, nonfinite_in, tensors_in
from opscope.hooks.ops.op import Site

_LARGEST_COPY = 16 << 20  # A larger input is kept as it is, and the program may overwrite it.
_RECENT_BYTES = 64 << 20
_RECENT_CALLS = 256
_SAMPLE = 64

Autocast = tuple[tuple[str, torch.dtype], ...]


class Likeness(NamedTuple):
    """Tells a tensor that a call made and did not return, such as a loss that a module keeps."""

    shape: torch.Size
    first: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Likeness:
        return cls(tensor.shape, dense(tensor).detach().reshape(-1)[:_SAMPLE].clone())


@dataclass(eq=False, slots=True)
class Operand:
    """A tensor that a call took. With a `value` and a `source`, the source only explains a NaN or Inf."""

    value: torch.Tensor | None
    source: int | None = None
    """The number of the call that gave it."""
    position: int | Likeness = 0
    """Among that call's tensors."""


@dataclass(eq=False)
class Call:
    number: int
    name: str
    function: Callable[..., Any]
    site: Site
    differentiable: bool
    grad_enabled: bool
    autocast: Autocast
    arguments: Any = None
    """Its args and kwargs, with `slot` in the place of each of `operands`."""
    slot: torch.Tensor | None = None
    operands: list[Operand] = field(default_factory=list)
    written: tuple[int, ...] = ()
    """The operands that it changed. They count among its tensors, after those that it returned."""
    needs: list[Call] = field(default_factory=list)
    random_state: RandomState | None = None
    buffers: list[tuple[dict[str, Any], str, torch.Tensor]] = field(default_factory=list)
    """A module's, as the call found them: each with the dict that holds it, and its name."""
    owner: torch.nn.Module | None = None
    """The model that the module is a part of."""
    nodes: range = range(0)
    """The sequence numbers of the autograd nodes that it made, if it hides other calls."""
    passes: int | None = None
    """While it is still running: how many backward passes have ended inside it."""
    size: int = 0


class _Kept(weakref.ref[Call]):
    __slots__ = ("key",)

    key: int


class _Link(weakref.ref[torch.Tensor]):
    __slots__ = ("call", "key", "position", "source")

    key: int
    source: int
    position: int
    call: Call | None


class Tape:
    def __init__(self) -> None:
        self.count = 0
        self.last_scalar: tuple[Call, int, torch.Tensor] | None = None
        """The graph's latest, which may be a loss: its call, its position there and its value."""
        calls: dict[int, _Kept] = {}
        self._calls, self._lose = calls, lambda kept: calls.pop(kept.key, None)
        self._recent: deque[Call] = deque()
        """Keeps the calls that no graph needs, for as long as one might explain a NaN in a batch."""
        self._recent_bytes = 0
        links: dict[int, _Link] = {}
        self._links, self._unlink = links, lambda link: links.pop(link.key, None)
        self._slot = torch.empty(0)

    def begin(
        self, name: str, function: Callable[..., Any], arguments: Any, site: Site, differentiable: bool
    ) -> Call:
        call = Call(self.count, name, function, site, differentiable, torch.is_grad_enabled(), _autocast())
        self.count += 1
        known: dict[int, Operand] = {}

        def take(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in known:
                known[id(tensor)] = self._operand(tensor, call)
            call.operands.append(known[id(tensor)])
            return self._slot

        try:
            call.arguments, call.slot = mapped(arguments, take), self._slot
        except Exception:  # The program must go on. A replay will say that it lacks this call.
            call.operands = []
        return call

    def end(self, call: Call, tensors: Iterable[torch.Tensor]) -> None:
        """`tensors` are those that the call returned, and then those that it changed."""
        if call.size > _RECENT_BYTES and not call.differentiable:
            return
        kept = self._calls[call.number] = _Kept(call, self._lose)
        kept.key = call.number
        self._recent.append(call)
        self._recent_bytes += call.size
        while len(self._recent) > (1 if self._recent_bytes > _RECENT_BYTES else _RECENT_CALLS):
            self._recent_bytes -= self._recent.popleft().size
        for position, tensor in enumerate(tensors):
            # A tensor of the graph that a call only passes on still comes from the graph.
            if not tensor.requires_grad or (call.differentiable and not tensor.is_leaf):
                link = self._links[id(tensor)] = _Link(tensor, self._unlink)
                link.key, link.source, link.position = id(tensor), call.number, position
                link.call = call if tensor.requires_grad else None
                if link.call and not tensor.ndim:
                    self.last_scalar = call, position, tensor.detach()

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._links

    def follows(self, call: Call, tensor: torch.Tensor | None) -> None:
        """Wherever `tensor` is needed, so is `call`: it has written to a view of it, or given it a hook."""
        if (link := self._links.get(id(tensor))) is not None and link.call:
            link.call.needs.append(call)

    def release(self, before: int) -> None:
        """Forgets the older calls. A program that keeps its losses would otherwise keep its batches."""
        while self._recent and self._recent[0].number < before:
            self._recent_bytes -= self._recent.popleft().size
        for number in [*self._calls]:
            if number < before and (call := self._call(number)):
                del self._calls[number]
                call.arguments, call.operands, call.needs, call.buffers = None, [], [], []

    def leading_to(self, last: Iterable[Call], explain: bool = False) -> list[Call]:
        """In order. With `explain`, also the calls outside the graph that made a NaN or Inf which it took."""
        found: dict[int, Call] = {}
        pending = list(last)
        while pending:
            call = pending.pop()
            if call.number in found or call.arguments is None:  # It was released, or never kept.
                continue
            found[call.number] = call
            pending += call.needs
            for operand in call.operands if explain else ():
                source = self._call(operand.source)
                if source and (operand.value is None or nonfinite_in(operand.value)):
                    pending.append(source)
        return [found[number] for number in sorted(found)]

    def _operand(self, tensor: torch.Tensor, call: Call) -> Operand:
        if type(tensor) is torch.nn.Parameter or (tensor.requires_grad and tensor.is_leaf):
            return Operand(tensor)
        link = self._links.get(id(tensor))
        source = None if link is None else self._call(link.source)
        operand = Operand(None, source.number, link.position) if source and link else Operand(None)
        if tensor.requires_grad and call.differentiable:
            if source is None and (source := self._maker_of(tensor)):
                operand = Operand(None, source.number, Likeness.of(tensor))
            if source:
                call.needs.append(source)
                return operand
        elif source and not call.differentiable:
            return operand
        size = tensor.numel() * tensor.element_size()
        call.size += size
        value = tensor.detach() if tensor.requires_grad else tensor
        value = value.clone() if call.differentiable and size <= _LARGEST_COPY else value
        operand.value = value.requires_grad_() if tensor.requires_grad and call.differentiable else value
        return operand

    def _maker_of(self, tensor: Any) -> Call | None:
        node = tensor.grad_fn._sequence_nr()
        return next((call for call in map(self._call, [*self._calls]) if call and node in call.nodes), None)

    def _call(self, number: Any) -> Call | None:
        kept = self._calls.get(number)
        return None if kept is None else kept()


def written_among(arguments: Any, written: list[torch.Tensor]) -> tuple[int, ...]:
    """The position of each of `written` among a call's operands."""
    positions = {id(tensor): position for position, tensor in enumerate(tensors_in(arguments))}
    return tuple(positions[id(tensor)] for tensor in written)


def device_kinds() -> tuple[str, ...]:
    accelerator = torch._C._get_accelerator()
    return ("cpu",) if accelerator is None or accelerator.type == "cpu" else ("cpu", accelerator.type)


def _autocast() -> Autocast:
    if not torch._C._is_any_autocast_enabled():
        return ()
    return tuple(
        (kind, torch.get_autocast_dtype(kind)) for kind in device_kinds() if torch.is_autocast_enabled(kind)
    )
