"""Where a MindSpore call's inputs and outputs meet the autograd graph. See `recording.autograd_hooks`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import mindspore as ms
from mindspore._c_expression import TensorPy
from mindspore.common.recompute import _StopRecomputationError
from mindspore.graph.api import _pynative_executor as executor

from opscope.hooks.adapters.mindspore.tensors import can_have_gradient
from opscope.hooks.recording import autograd_hooks
from opscope.hooks.recording.autograd import Autograd
from opscope.hooks.recording.autograd_hooks import Tap
from opscope.hooks.recording.backward import Backward

_WROTE_A_VIEW = "it changed a view in place"
_MARKER = ms.Parameter(ms.Tensor([0.0]), "opscope")


class _MindSporeEdges:
    """A call's inputs, as the graph knew them before it ran."""

    def __init__(self, tensors: list[Any]) -> None:
        self._edges: dict[tuple[int, int], Tap] = {}
        self._nodes = []  # A node's id is its address, which a write must not free for another.
        for position, tensor in enumerate(tensors):
            if can_have_gradient(tensor) and (node := tensor._grad_node) is not None:
                self._edges.setdefault((node._unique_id(), tensor._output_index), Tap(position))
                self._nodes.append(node)
        # MindSpore does not tell its next sequence number. An unused view draws one, and saves nothing.
        self.first: int = TensorPy.unsqueeze(_MARKER, 0)._grad_node._sequence_nr() + 1

    def at(self, node: Any, slot: int) -> Tap | None:
        return self._edges.get((node._unique_id(), slot))


class MindSporeAutograd(Autograd):
    control_flow = (_StopRecomputationError,)

    def before_call(self, inputs: list[Any], may_write: bool) -> _MindSporeEdges | None:
        return _MindSporeEdges(inputs) if executor.requires_grad() else None

    def watch_backward(self, before: _MindSporeEdges, outputs: list[Any], backward: Backward) -> bool:
        ends = [
            (node, tensor._output_index, Tap(position))
            for position, tensor in enumerate(outputs)
            if can_have_gradient(tensor) and (node := tensor._grad_node) is not None and not node.is_leaf()
        ]
        end = max((node._sequence_nr() + 1 for node, _, _ in ends), default=0)
        return autograd_hooks.watch(_MindSporeGraph(before.first, end), ends, before.at, backward)

    def in_backward(self) -> bool:
        return bool(executor.get_current_autodiff_engine_id() >= 0)


AUTOGRAD = MindSporeAutograd()


class _MindSporeGraph(autograd_hooks.Graph):
    def __init__(self, first: int, end: int) -> None:
        self.first, self.end = first, end
        self._doubt: str | None = None

    def key(self, node: Any) -> Hashable:
        return int(node._unique_id())

    def quiet(self) -> AbstractContextManager[object]:
        return ms._no_grad()  # type: ignore[no-any-return]

    def current_pass(self) -> Hashable:
        return int(executor.get_current_autodiff_engine_id())

    def after_pass(self, callback: Callable[[], None]) -> None:
        executor.queue_backward_final_callback(callback)

    def builds_graph(self) -> bool:
        return bool(executor.requires_grad())

    def caveat(self) -> str | None:
        return self._doubt

    def visit(self, node: Any) -> None:
        if node.name().startswith("CopySlice"):
            self._doubt = _WROTE_A_VIEW
