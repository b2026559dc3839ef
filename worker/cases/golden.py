"""Has a case's results judged by the audit's reference process, against the function that the table chose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import is_
from typing import Any

from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.gaps import REFERENCE_LOST
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.frameworks.caller import Caller, NoBackward
from opscope.hooks.frameworks.registry import FRAMEWORKS, adapter, provides
from opscope.hooks.frameworks.replayer import REFERENCE_FAILED
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.tensors.formats import eps_of
from opscope.worker.cases.case import BadCase, Case
from opscope.worker.cases.functions import find_function, framework_of, is_in_place, op_name, tensors_in
from opscope.worker.cases.kernel import Kernel, same_bits

# What ops-test-kit takes for the half of a tolerance that a row leaves out.
_USUAL_RTOL, _USUAL_ATOL = 1e-4, 1e-8
_LARGE_BYTES = 64 << 20


class ReferenceLost(Exception):
    """The case ran, and opscope failed to judge it."""


class Golden:
    def __init__(self, case: Case, kernel: Kernel, evidence: bool) -> None:
        self._case, self._kernel, self._evidence = case, kernel, evidence
        self._name = case.reference or case.function
        self._function = find_function(case.reference, "golden_api") if case.reference else kernel.function
        self._framework = framework_of(self._name, self._function) if case.reference else kernel.framework
        REFERENCE.warm_up()

    def judge(self, call: OpCall, got: Results) -> Judgement:
        """Raises `BadCase` if the table's own reference fails, and `NoBackward` if it has no gradients."""
        if not got.outputs:
            raise BadCase(
                "api_name", f"{call.function} returned no tensor and changed none: nothing to check"
            )
        replayed = self._replay_of(call)
        compared = got if call.backward else self._results_to_compare(got, same_call=replayed is call)
        count = len(call.output_dtypes if call.backward else compared.outputs)
        tolerances = self._tolerances(compared, count, call.backward)
        judgement = REFERENCE.judge(replayed, compared, self._callable(count), tolerances)
        if not self._evidence:
            judgement = judgement.with_evidence(lambda _: None)
        if sum(array.nbytes for array in call.inputs) > _LARGE_BYTES:
            REFERENCE.rest()  # Not after every case, because it may restart the process.
        if judgement.reason == REFERENCE_LOST:
            raise ReferenceLost(f"{judgement.reason}: {judgement.detail}")
        if judgement.reason == REFERENCE_FAILED and (self._case.reference or self._is_builtin):
            problem = f"the reference {self._name} failed: {judgement.detail}. Name another, or `disable`"
            raise BadCase("golden_api", problem)
        return replace(judgement, fault=judgement.fault and _on_device(judgement.fault, call, got, compared))

    def replay(self, call: OpCall) -> None:
        """Runs the reference alone, for a forward call. Raises `NoReference`."""
        REFERENCE.replay(self._replay_of(call), self._callable(len(call.output_dtypes)))

    def _replay_of(self, call: OpCall) -> OpCall:
        """The call that the reference makes. It returns its results wherever it can."""
        kernel = self._kernel
        if not self._case.reference:
            without_outs = kernel.template_without_outs
            return replace(call, template=without_outs) if kernel.outs and without_outs else call
        if call.backward and self._framework != call.framework:
            raise NoBackward(f"{self._name} is of another framework")
        template = kernel.template_for(self._name, self._function, self._framework)
        # A user's reference says nothing of the op by its name.
        named = replace(call, op=op_name(self._name), function=self._name) if self._is_builtin else call
        return replace(
            named,
            framework=self._framework,
            template=template or kernel.template_without_outs or kernel.template,
            changes=(0,) if is_in_place(self._name) else (),
        )

    @property
    def _is_builtin(self) -> bool:
        library = self._name.partition(".")[0]
        return provides(library, Caller) and adapter(library, Caller).is_builtin(self._name)

    def _callable(self, count: int) -> Callable[..., Any] | None:
        if self._is_builtin and not (self._case.reference or self._kernel.returns_numbers):
            return None
        by_name = self._name.partition(".")[0] in FRAMEWORKS
        return _Plain(self._name if by_name else self._function, self._framework, count)

    def _results_to_compare(self, got: Results, *, same_call: bool) -> Results:
        """A result that is written is judged once, as an output, under that output's tolerance."""
        written = [got.changed[position] for position in self._kernel.written]
        outputs: list[Array | None] = got.outputs if same_call or not written else [*written]
        if self._case.reference:  # It need not write where the kernel does.
            return Results(outputs)
        others = {
            position: array
            for position, array in got.changed.items()
            if not any(map(partial(same_bits if position in self._kernel.written else is_, array), outputs))
        }
        return Results(outputs, others)

    def _tolerances(self, got: Results, count: int, backward: bool) -> list[Tolerance | None]:
        """For a call with `count` outputs. Gradients take the tolerance of the first."""
        pairs = _per_output(self._case.tolerances, count, "precision_tolerances")
        atols = _per_output(self._case.atols, count, "absolute_precision")
        stated: list[Tolerance | None] = []
        for position, result in enumerate(got.outputs):
            pair, atol = (pairs[0], atols[0]) if backward else (pairs[position], atols[position])
            if result is None or (pair is None and atol is None):
                stated.append(None)
                continue
            eps = eps_of(result.dtype)
            rtol, share = pair or (eps and max(eps, _USUAL_RTOL), 0.0)
            stated.append(Tolerance(rtol, _USUAL_ATOL if atol is None else atol, share))
        return stated


def _on_device(fault: Fault, call: OpCall, got: Results, compared: Results) -> Fault:
    """The fault in terms of the device's call, which is the one that a repro makes."""
    worst = fault.worst
    for position, array in got.changed.items():
        if worst and worst.role == "output" and compared.outputs[worst.position] is array:
            worst = replace(worst, role="changed", position=position)
    return replace(fault, worst=worst, evidence=fault.evidence and replace(fault.evidence, call=call))


def _per_output(entries: tuple[Any, ...], count: int, column: str) -> list[Any]:
    if len(entries) > max(count, 1):
        raise BadCase(column, f"it has {len(entries)} entries, and the call gives {count} outputs")
    return [*entries] * count if len(entries) == 1 else [*entries, *[None] * (count - len(entries))]


@dataclass(frozen=True, slots=True)
class _Plain:
    """Runs in the reference process. A framework's functions go by name, because some cannot be pickled."""

    function: str | Callable[..., Any]
    framework: str
    count: int

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        function = (
            find_function(self.function, "golden_api") if isinstance(self.function, str) else self.function
        )
        outputs = tensors_in(function(*args, **kwargs), self.framework)
        if outputs and len(outputs) != self.count:
            raise ValueError(f"it gives {len(outputs)} outputs, and the function under test {self.count}")
        return outputs
