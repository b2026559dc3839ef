"""The function under test, ready to be run on the device as often as a case needs, from the same inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.frameworks.caller import Caller, NoBackward, NotInstalled
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.ops.arguments import Constant, fill, leaves
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.tensors.dtypes import name_of
from opscope.worker.call import Call
from opscope.worker.cases.binding import bind, bind_blindly, positions_in
from opscope.worker.cases.case import BadCase, Case
from opscope.worker.cases.functions import find_function, framework_of, is_in_place, op_name, tensors_in
from opscope.worker.cases.operands import Operands
from opscope.worker.cases.values import is_inexact
from opscope.worker.devices import misplacement


class Kernel:
    def __init__(self, case: Case, device: str) -> None:
        self._case, self._device = case, device
        self.function = find_function(case.function, "api_name")
        self.framework = framework_of(case.function, self.function)
        if not provides(self.framework, Caller):
            raise NotInstalled(f"opscope cannot call {self.framework} from a table")
        self._runtime = adapter(self.framework, Runtime)
        if problem := self._runtime.too_old():
            raise NotInstalled(problem)
        self._caller = adapter(self.framework, Caller)
        self._tensors = adapter(self.framework, Tensors)
        self._operands = Operands(case, self.framework, device)
        slots, in_place = self._operands.slots, is_in_place(case.function)
        self.outs = [index for index in case.outs if slots[index] and not in_place]
        self._without_outs = [slot for index, slot in enumerate(slots) if index not in self.outs]
        self.written = positions_in(slots[:1] if in_place else [slots[index] for index in self.outs])
        """The positions of the inputs that the table says are results."""
        self.returns_numbers = False
        """Whether a run has returned a plain number, such as `equal` does."""
        signatures = self._caller.signatures(case.function, self.function)
        binding = bind(self._caller, signatures, slots, self.outs, case.attributes)
        self._binding = binding or bind_blindly(self._caller, slots, self.outs, case.attributes)
        self.template = self._binding.template
        self.template_without_outs = self.template
        """The same call, returning its results. None for a function that must be given its outputs."""
        if self.outs and binding:
            self.template_without_outs = self.template_for(case.function, self.function, self.framework)
        elif self.outs:
            self.template_without_outs = bind_blindly(
                self._caller, self._without_outs, [], case.attributes
            ).template

    def template_for(self, name: str, function: Callable[..., Any], framework: str) -> Any:
        """The inputs and attributes as a function takes them. None if they do not fit its signature."""
        caller = adapter(framework, Caller)
        signatures = caller.signatures(name, function)
        binding = bind(caller, signatures, self._without_outs, [], self._case.attributes)
        return binding and binding.template

    def op_call(self) -> OpCall:
        name, operands = self._case.function, self._operands
        return OpCall(
            self.framework,
            op_name(name),
            name,
            self.template,
            operands.arrays,
            strides=operands.strides,
            device=self._device.partition(":")[0],
            parameters=self._caller.parameter_names(name, self.function),
        )

    def call(self, template: Any, tensors: list[Any] | None = None) -> Call:
        args, kwargs = fill(template, self._operands.fresh() if tensors is None else tensors, self._resolve)
        if self._binding.takes_device and not self._operands.arrays:  # Else `zeros` would run on the host.
            kwargs["device"] = self._device
        self._caller.seed(self._operands.seed)
        return Call(self.function, args, kwargs)

    def forward(self, call: OpCall) -> tuple[OpCall, Results]:
        """Runs it. The call that comes back has what the judge must know of that run."""
        tensors = self._operands.fresh()
        try:
            result = self.call(call.template, tensors)()
        except Exception as error:
            if self._caller.lacks_kernel(error):
                raise NotInstalled(str(error).partition(". ")[0]) from None
            raise
        self.returns_numbers = any(isinstance(leaf, int | float | complex) for leaf in leaves(result))
        returned = tensors_in(result, self.framework)
        self._check_place([*tensors, *returned])
        outputs = [self._tensors.to_numpy(tensor) for tensor in returned]
        after = [self._tensors.to_numpy(tensor) for tensor in tensors]
        # What should be written to is compared even if it was not, and what should not be, if it was.
        expected = self.written or self._binding.constants
        changed = {
            position: array
            for position, array in enumerate(after)
            if position in expected or not same_bits(array, call.inputs[position])
        }
        outputs = outputs or list(changed.values())
        call = replace(
            call,
            output_dtypes=[name_of(output.dtype) for output in outputs],
            changes=tuple(changed),
            precision=dict(self._runtime.precision([*tensors, *returned])),
        )
        return call, Results([*outputs], changed)

    def backward(self, call: OpCall) -> tuple[OpCall, Results]:
        """As `forward`, for the gradients of a call that has been through it. Raises `NoBackward`."""
        if self.outs:
            if not self.template_without_outs:
                raise NoBackward("it must be given its outputs")
            call = replace(call, template=self.template_without_outs, changes=())
        used = set(positions_in(call.template)) - set(self._binding.constants)
        wanted = [n in used and is_inexact(array.dtype) for n, array in enumerate(call.inputs)]
        if not any(wanted):
            raise NoBackward("no input is a floating-point tensor")
        weights: dict[int, Array] = {}

        def forward(tensors: list[Any]) -> list[Any]:
            returned = tensors_in(self.call(call.template, tensors)(), self.framework)
            return returned or [tensors[position] for position in call.changes]

        def weigh(position: int, output: Any) -> Any:
            weights[position] = self._operands.gradient(
                position, tuple(output.shape), call.output_dtypes[position]
            )
            return self._operands.placed(weights[position])

        gradients = self._caller.gradients(forward, self._operands.fresh(), wanted, weigh)
        grad_outputs = [weights.get(position) for position in range(len(call.output_dtypes))]
        arrays = [None if gradient is None else self._tensors.to_numpy(gradient) for gradient in gradients]
        return replace(call, requires_grad=wanted, grad_outputs=grad_outputs), Results(arrays)

    def _resolve(self, constant: Constant) -> Any:
        is_dtype = constant.kind == "dtype"
        return self._operands.dtype(constant.name) if is_dtype else self._caller.resolve(constant)

    def _check_place(self, tensors: list[Any]) -> None:
        used = {self._tensors.describe(tensor).device for tensor in tensors}
        if used and misplacement(self._device, self._device, used):
            problem = (
                f"{self._case.function} ran on {', '.join(sorted(used))}, which is not the worker's device"
            )
            raise BadCase("api_name", problem)

    def check_chip(self) -> None:
        """Raises `NotInstalled` if the case is for other chips."""
        if not self._case.chips:
            return
        self._operands.placed(np.zeros(1, np.float32))  # A device that has not been started has no name.
        chip = self._runtime.versions().get("card", self._device)
        if not self._case.is_for(chip):
            raise NotInstalled(f"soc_series leaves out {chip}")


def same_bits(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and first.tobytes() == second.tobytes())
