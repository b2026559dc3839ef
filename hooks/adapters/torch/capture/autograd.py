"""Where a PyTorch call's inputs and outputs meet the autograd graph. See `recording.autograd_hooks`.

Two things move a gradient off a tensor's own edge. Writing to a view rewrites the history of its base, so
the gradient is then a window of the base's. And autocast casts a weight once for all its uses, so one use's
share is on the edge to that cast.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import _StopRecomputationError

from opscope.hooks.recording import autograd_hooks
from opscope.hooks.recording.autograd import Autograd
from opscope.hooks.recording.autograd_hooks import Tap
from opscope.hooks.recording.backward import BYPASSED, Backward

_MOST_SEARCHED = 8  # With more inputs than this, a table finds their edges sooner.
_HIDDEN = "opscope.hidden"
_UNRETURNED = "it changed an input in place without returning it"
_SHARED_BASE = "it changed a view of another of its inputs in place"

_Leaf = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_next_sequence_number = torch._C._autograd._get_sequence_nr
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback


class InputEdges:
    """A call's inputs, as the graph knew them before it ran."""

    __slots__ = ("autocast", "edges", "first", "leaves", "tensors", "writable")

    def __init__(self, tensors: list[Any], may_write: bool) -> None:
        self.tensors = tensors
        self.edges: dict[tuple[Any, int], Tap] = {}
        self.leaves: dict[int, Tap] = {}
        self.writable: list[tuple[int, int, tuple[Any, int] | None]] = []
        """The position and version of each input that may change, and the edge of its base."""
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor):
                continue
            if tensor.requires_grad:
                node = tensor.grad_fn
                if node is None:
                    self.leaves.setdefault(id(tensor), Tap(position))
                else:
                    self.edges.setdefault((node, tensor.output_nr), Tap(position))
            if may_write and not tensor.is_inference():
                base = tensor._base
                self.writable.append((position, tensor._version, None if base is None else _edge(base)))
        self.autocast = torch._C._is_any_autocast_enabled()
        self.first = _next_sequence_number()

    def at(self, node: Any, slot: int) -> Tap | None:
        if type(node) is _Leaf:
            return self.leaves.get(id(node.variable))
        tap = self.edges.get((node, slot))
        if tap is None and self.autocast and node.name() == "ToCopyBackward0":
            source = node.next_functions[0][0]
            if type(source) is _Leaf and (tap := self.leaves.get(id(source.variable))):
                device, dtype = source.variable.device, source.variable.dtype
                return Tap(tap.position, lambda gradient: gradient.to(device, dtype))
        return tap


Before = InputEdges | tuple[list[Any], int]
"""Inputs that the call leaves alone can wait until it has run: only its first sequence number can't."""


class TorchAutograd(Autograd):
    control_flow = (_StopRecomputationError,)

    def before_call(self, inputs: list[Any], may_write: bool) -> Before | None:
        if not torch.is_grad_enabled():
            return None
        if not may_write:
            return inputs, _next_sequence_number()
        try:
            return InputEdges(inputs, may_write)
        except RuntimeError:  # A view that autograd can no longer follow. The op itself will say so.
            return None

    def watch_backward(self, before: Before, outputs: list[Any], backward: Backward) -> bool:
        if isinstance(before, InputEdges):
            return _watch_any(before, outputs, backward)
        tensors, first = before
        made = _next_sequence_number() - first
        if not made:
            return False
        if (
            made == 1 == len(outputs)
            and len(tensors) <= _MOST_SEARCHED
            and not (backward.reads_early or backward.repeats)
        ):
            node = outputs[0].grad_fn
            if node is not None and not outputs[0].output_nr and node._sequence_nr() == first:
                positions = _positions(tensors, node)
                if positions is not None:
                    node.register_hook(
                        partial(autograd_hooks.report_lone, _ANY_GRAPH, first + 1, positions, backward)
                    )
                    return True
        inputs = InputEdges(tensors, may_write=False)
        inputs.first = first
        return _watch_any(inputs, outputs, backward)

    def in_backward(self) -> bool:
        return torch._C._current_graph_task_id() >= 0


def _positions(tensors: list[Any], node: Any) -> list[int | None] | None:
    """The input that each of a node's edges leads to. None if one leads elsewhere."""
    positions: list[int | None] = []
    for following, slot in node.next_functions:
        if following is None:
            positions.append(None)
            continue
        leaf = following.variable if type(following) is _Leaf else None
        for position, tensor in enumerate(tensors):
            if tensor is leaf or (
                leaf is None and getattr(tensor, "grad_fn", None) is following and tensor.output_nr == slot
            ):
                positions.append(position)
                break
        else:
            return None
    return positions


def _watch_any(inputs: InputEdges, outputs: list[Any], backward: Backward) -> bool:
    tensors = [
        (position, tensor)
        for position, tensor in enumerate(outputs)
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad
    ]
    if not tensors:
        return False
    graph = _TorchGraph(inputs.first, hides_inside=backward.hides_inside)
    rewritten = _follow_writes(inputs, outputs, graph) if inputs.writable else ()
    ends = []
    for position, tensor in tensors:
        base = tensor._base
        if base is not None and (
            id(tensor) in rewritten or _hides_base(tensor, base, inputs, outputs, graph)
        ):
            ends.append((base.grad_fn, base.output_nr, Tap(position, _window(tensor, base))))
        elif (node := tensor.grad_fn) is not None:
            ends.append((node, tensor.output_nr, Tap(position)))
    graph.end = _next_sequence_number()
    if graph.end - graph.first > 1 and not tensors[0][1].is_cpu:
        graph.in_order = not any(isinstance(each, torch.Tensor) and each.is_cpu for each in inputs.tensors)
    return autograd_hooks.watch(graph, ends, inputs.at, backward)


def is_inside_an_op() -> bool:
    """Whether Python code in a backward pass is a kernel's, or the backward of an autograd function.

    Such a backward turns gradients on only to compute a forward pass again, and that is recorded.
    """
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality):
        return True
    node = torch._C._current_autograd_node()
    return isinstance(node, torch._C._FunctionBase) and (
        not torch.is_grad_enabled() or _HIDDEN in node.metadata
    )


class _TorchGraph(autograd_hooks.Graph):
    doubt: str | None = None
    probes: tuple[tuple[torch.Tensor, int], ...] = ()
    """Tensors that count the writes to the outputs' memory, with their counts as the call returned."""

    key = id  # type: ignore[assignment]
    quiet = torch._C.DisableTorchFunction

    def __init__(self, first: int, hides_inside: bool) -> None:
        self.first = first
        self._hides_inside = hides_inside

    def current_pass(self) -> Hashable:
        return torch._C._current_graph_task_id(), threading.get_ident() if self.in_order else None

    def after_pass(self, callback: Callable[[], None]) -> None:
        _queue_callback(callback)

    def builds_graph(self) -> bool:
        return torch.is_grad_enabled()

    def caveat(self) -> str | None:
        if self.probes and any(probe._version != version for probe, version in self.probes):
            return BYPASSED
        return self.doubt

    def visit(self, node: Any) -> None:
        if self._hides_inside and isinstance(node, torch._C._FunctionBase):
            node.metadata[_HIDDEN] = True


_ANY_GRAPH = _TorchGraph(0, hides_inside=False)


def _follow_writes(inputs: InputEdges, outputs: list[Any], graph: _TorchGraph) -> set[int]:
    """Moves each view that was written to onto its base's edge. Gives their ids."""
    views = set()
    for position, version, base_edge in inputs.writable:
        tensor = inputs.tensors[position]
        if tensor._version == version or not tensor.requires_grad or id(tensor) in views:
            continue
        if not any(tensor is output for output in outputs):
            # Views share one version, so this may be only a sibling of the input that was written to.
            is_sibling = any(_root(tensor) is _root(t) for t in outputs if isinstance(t, torch.Tensor))
            # A fused loss may use its input as workspace, which leaves that input's history as it was.
            writer = _root(tensor).grad_fn
            if not is_sibling and writer is not None and writer._sequence_nr() >= inputs.first:
                graph.doubt = _UNRETURNED
        elif base_edge is not None and _edge(tensor._base) != base_edge:
            views.add(id(tensor))
            if base_edge in inputs.edges or not _has_window(tensor, tensor._base):
                graph.doubt = _SHARED_BASE
                views.discard(id(tensor))
            elif base_edge[0] is not None:
                inputs.edges[base_edge] = Tap(position, _window(tensor, tensor._base))
    return views


def _hides_base(view: Any, base: Any, inputs: InputEdges, outputs: list[Any], graph: _TorchGraph) -> bool:
    """Whether `view` is all that can be seen of a tensor that the call made, as `linear` on 3-D input gives.

    The view's own node would be bypassed if someone wrote to it later. The base's never is.
    """
    node = base.grad_fn
    if node is None or node._sequence_nr() < inputs.first or any(base is each for each in inputs.tensors):
        return False
    siblings = [each for each in outputs if isinstance(each, torch.Tensor) and _root(each) is base]
    if all(each is view for each in siblings) and _has_window(view, base):
        return True
    probe = base.detach()  # It counts the base's writes, and once emptied holds none of its memory.
    probe.data = probe.new_empty(0)
    graph.probes += ((probe, probe._version),)
    return False


def _has_window(view: Any, base: Any) -> bool:
    """Whether each element of `view` is a different element of `base`."""
    if view.dtype is not base.dtype or view.is_conj() or view.is_neg() or not _is_plain(view):
        return False
    if view.is_contiguous():
        return True
    reach = 0
    for stride, length in sorted(zip(view.stride(), view.shape, strict=True)):
        if length > 1 and stride <= reach:
            return False
        reach += stride * (length - 1)
    return True


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and not tensor.is_nested and torch._C._has_storage(tensor)


def _window(view: Any, base: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    shape, strides, offset = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    base_strides = base.stride()

    def window(gradient: torch.Tensor) -> torch.Tensor:
        if gradient.stride() != base_strides:
            gradient = gradient.new_empty_strided(gradient.shape, base_strides).copy_(gradient)
        return gradient.as_strided(shape, strides, gradient.storage_offset() + offset)

    return window


def _edge(tensor: Any) -> tuple[Any, int]:
    return tensor.grad_fn, tensor.output_nr


def _root(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base
