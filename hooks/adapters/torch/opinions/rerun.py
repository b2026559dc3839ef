"""Runs the forward of an `autograd.Function` or of a registered op again, where the program is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_flatten, tree_unflatten

from opscope.hooks.adapters.torch.opinions.state import RandomState
from opscope.hooks.adapters.torch.opinions.tape import AtenTape, Taping
from opscope.hooks.adapters.torch.replayer import as_recorded
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.frameworks.opinions import Rerun, Tape
from opscope.hooks.ops.arguments import TensorSlot, leaves
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.record import Record

_REGISTERED = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def rerun_of(record: Record, live: Any, random_state: object) -> Rerun | None:
    if not isinstance(random_state, RandomState):
        return None
    if not all(isinstance(tensor, torch.Tensor) for tensor in (*live.inputs, *live.outputs)):
        return None
    if isinstance(live.function, _REGISTERED):
        hand_written = not _is_composite(live.function)
    else:
        hand_written = any(isinstance(output.grad_fn, BackwardCFunction) for output in live.outputs)
    return TorchRerun(live, random_state) if hand_written else None


class TorchRerun(Rerun):
    def __init__(self, live: Any, random_state: RandomState) -> None:
        self._function, self._random_state = live.function, random_state
        self._devices = [tensor.device for tensor in live.inputs]
        # The program's tensors are not held: that would keep their memory, and their graph.
        self._leaves, self._structure = tree_flatten((live.args, live.kwargs))
        places = {n: leaf for n, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor)}
        for position, tensor in enumerate(live.inputs):
            if (place := next((n for n, leaf in places.items() if leaf is tensor), None)) is not None:
                self._leaves[place] = TensorSlot(position, "torch")
                del places[place]
        taken = [leaf.index for leaf in self._leaves if isinstance(leaf, TensorSlot)]
        self.differentiable = [n for n in taken if live.inputs[n].requires_grad]
        self.parameters = [n for n in self.differentiable if live.inputs[n].is_leaf]
        self.roots = [*_code_of(live.function), *self._leaves]
        self._collectives: list[int] | None = None

    def traced(self, call: OpCall) -> tuple[list[Array], Tape | None]:
        with self._as_called(call) as tensors, Taping(tensors, self.differentiable) as taping:
            outputs = self._forward(tensors)
        return _arrays(outputs), taping.finish(outputs)

    def outputs(self, call: OpCall) -> list[Array]:
        with self._as_called(call) as tensors:
            return _arrays(self._forward(tensors))

    def played(self, tape: Tape, call: OpCall) -> list[Array] | None:
        assert isinstance(tape, AtenTape)
        with self._as_called(call) as tensors, torch._C._DisableAutocast():  # Its casts are on the tape.
            try:
                return _arrays(tape.play(tensors))
            except (RuntimeError, IndexError, ValueError):  # As when a shape depended on the values.
                return None

    def before_backward(self) -> None:
        self._collectives = _collectives_so_far()

    def backward_communicated(self) -> bool:
        return self._collectives is None or self._collectives != _collectives_so_far()

    @contextlib.contextmanager
    def _as_called(self, call: OpCall) -> Iterator[list[torch.Tensor]]:
        """Gives copies of the call's inputs, each on its device."""
        device = next((each for each in self._devices if each.type != "cpu"), self._devices[0])
        with as_recorded(call, device), self._random_state.in_force(), torch.no_grad():
            pairs = zip(call.inputs, self._devices, strict=True)
            tensors = [TENSORS.from_numpy(array).to(place, copy=True) for array, place in pairs]
            yield [tensors[call.repeats.get(position, position)] for position in range(len(tensors))]

    def _forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        flat = [tensors[leaf.index] if isinstance(leaf, TensorSlot) else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(flat, self._structure)
        return [leaf for leaf in leaves(self._function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]


def _arrays(tensors: list[torch.Tensor]) -> list[Array]:
    """Copies, since an output may be a buffer that the next run uses again."""
    return [TENSORS.copy_to_numpy(tensor) for tensor in tensors]


def _is_composite(op: Any) -> bool:
    """Whether autograd differentiates the ops inside it."""
    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, n) for n in op.overloads()]
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return all(overload.has_kernel_for_dispatch_key(key) for overload in overloads)


def _code_of(function: Any) -> list[Any]:
    """The Python objects that run when `function` does, as far as PyTorch tells."""
    if isinstance(function, _REGISTERED):
        packet: Any = getattr(function, "overloadpacket", function)
        definition = OPDEFS.get(packet._qualified_op_name)
        return [*definition._backend_fns.values(), definition._setup_context_fn] if definition else []
    owner = getattr(function, "__self__", None)
    return [owner if isinstance(owner, type) else function]


def _collectives_so_far() -> list[int] | None:
    """How many each group of several ranks has run. None if one does not count them."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    groups = [group for group in torch.distributed.distributed_c10d._world.pg_map if group.size() > 1]
    try:
        return [group._get_sequence_number_for_group() for group in groups]  # type: ignore[attr-defined]
    except RuntimeError:
        return None
