"""Makes a call on a device, with each input laid out as the call says. The device need only copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.gaps import UNREADABLE
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Evidence, Worst
from opscope.hooks.auditing.trials.preconditions import stays_on_host
from opscope.hooks.frameworks.caller import Caller
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import NoReference, Replayer
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.ops.arguments import Constant, fill, leaves
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.tensors.dtypes import name_of
from opscope.hooks.tensors.guards import bare, guarded, view_of

_functions: dict[str, Callable[..., Any]] = {}


def function_of(call: OpCall) -> Callable[..., Any]:
    """Finding one by its name costs more than calling it."""
    if call.function not in _functions:
        _functions[call.function] = adapter(call.framework, Replayer).resolve(call)
    return _functions[call.function]


class DeviceCall:
    """Runs once. Afterwards `call` has what the judge must know of that run."""

    def __init__(
        self,
        call: OpCall,
        device: str,
        function: Callable[..., Any] | None = None,
        *,
        guards_all: bool = True,
    ) -> None:
        """Without `guards_all`, only the inputs that have an offset lie among guard bytes."""
        if guards_all:
            call = replace(call, offsets=dict.fromkeys(range(len(call.inputs)), 0) | dict(call.offsets))
        self.call, self._device, self._function, self._guards_all = call, device, function, guards_all
        self._tensors, self._caller = adapter(call.framework, Tensors), adapter(call.framework, Caller)
        self._before = [
            guarded(array, call.strides[n], call.offsets[n], n in call.changes)
            if n in call.offsets
            else bare(array, call.strides[n])
            for n, array in enumerate(call.inputs)
        ]
        self._memories: list[Any] = []
        self._outputs: list[Any] = []
        self._weighed: set[int] = set()  # The outputs that take a gradient. A norm's statistics take none.
        self.results = Results()

    def run(self) -> None:
        call = self.call
        inputs = [self._input(position) for position in range(len(call.inputs))]
        precision = dict(adapter(call.framework, Runtime).precision(inputs))
        self.call = replace(call, precision=precision, device=self._device.partition(":")[0])
        if call.backward:
            gradients = self._caller.gradients(self._forward, inputs, call.requires_grad, self._gradient)
            self.results = Results([None if each is None else self._read(each) for each in gradients])
            sent = [each if n in self._weighed else None for n, each in enumerate(call.grad_outputs or ())]
            self.call = replace(self.call, grad_outputs=sent)
            return
        outputs = [self._read(output) for output in self._forward(inputs)]
        self.results = Results([*outputs], {n: self._read(inputs[n]) for n in call.changes})
        self.call = replace(self.call, output_dtypes=[name_of(output.dtype) for output in outputs])

    def first_output(self) -> Array:
        """That of the forward pass, which a backward call runs too."""
        return self._read(self._outputs[0])

    def stray_write(self) -> Fault | None:
        """A change to an input that the call should only read, or to the guard bytes round any input."""
        call = self.call
        for position, (before, memory) in enumerate(zip(self._before, self._memories, strict=True)):
            after = self._read(memory)[: before.size]
            if after.tobytes() == before.tobytes():
                continue
            inside = np.zeros(before.size, bool)
            layout = call.inputs[position].shape, call.strides[position], call.offsets.get(position, 0)
            view_of(inside, *layout)[...] = True
            writable = inside & (position in call.changes)
            stray = (after.view(np.uint8) != before.view(np.uint8)).reshape(before.size, -1).any(
                1
            ) & ~writable
            if not stray.any():
                continue
            if (stray & inside).any():
                message = f"it overwrote input {position}, which it should only read"
            else:
                message = (
                    f"it wrote outside input {position}, over {np.count_nonzero(stray):,} guard elements"
                )
            first = int(stray.argmax())
            worst = Worst(
                "memory", position, (first,), float(after[first].real), float(before[first].real), 0
            )
            return Fault(
                "wrong", message, worst, evidence=Evidence(call, before, np.where(writable, np.inf, 0))
            )
        return None

    def _forward(self, inputs: list[Any]) -> list[Any]:
        call = self.call
        inputs = [inputs[call.repeats.get(position, position)] for position in range(len(inputs))]
        args, kwargs = fill(call.template, inputs, self._resolve)
        returned = (self._function or function_of(call))(*args, **kwargs)
        outputs = [leaf for leaf in leaves(returned) if self._tensors.is_tensor(leaf)]
        self._outputs = outputs or [inputs[position] for position in call.changes]
        return self._outputs

    def _input(self, position: int) -> Any:
        call = self.call
        memory = self._placed(
            self._before[position], "cpu" if stays_on_host(call, position) else self._device
        )
        self._memories.append(memory)
        shape, offset = call.inputs[position].shape, call.offsets.get(position, 0)
        return self._caller.view(memory, shape, call.strides[position], offset)

    def _gradient(self, position: int, _: Any) -> Any:
        assert self.call.grad_outputs
        gradient, strides = self.call.grad_outputs[position], self.call.grad_strides[position]
        if gradient is None or strides is None:
            raise NoReference(UNREADABLE)
        self._weighed.add(position)
        memory = guarded(gradient, strides, 0, False) if self._guards_all else bare(gradient, strides)
        return self._caller.view(self._placed(memory, self._device), gradient.shape, strides, 0)

    def _placed(self, memory: Array, device: str) -> Any:
        placed = self._tensors.place(self._tensors.from_numpy(memory.copy()), device)
        return self._caller.view(placed, memory.shape, (1,), 0)

    def _read(self, tensor: Any) -> Array:
        return self._tensors.to_numpy(tensor)

    def _resolve(self, constant: Constant) -> Any:
        return self._device if constant.kind == "device" else self._caller.resolve(constant)
