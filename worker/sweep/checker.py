"""Takes one case through its checks: on the host, then on the device, then before the judge."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.gaps import UNREADABLE
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.opinions.distribution import TOO_FEW
from opscope.hooks.auditing.opinions.selection import opinion_on_random
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.results import Evidence, Finding
from opscope.hooks.auditing.trials.device_call import DeviceCall
from opscope.hooks.frameworks.caller import NoBackward
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import NoReference, Replayer
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import RANDOM, traits_of
from opscope.worker.cases.finding import finding_of
from opscope.worker.cases.runner import time_limit
from opscope.worker.sweep.case import Case, Form
from opscope.worker.sweep.cell import DeviceFailed, Status
from opscope.worker.sweep.forms import as_returned, backward_of, in_form

_HOST = "cpu"
_LONGEST_ERROR = 300
_STARTING_SECONDS = 30
"""What the reference process may take to import its framework."""


class Outcome(NamedTuple):
    """Of one pass of a case."""

    status: Status
    call: OpCall
    """As it was made on the device."""
    reason: str = ""
    """Why it is unsupported or unchecked."""
    finding: Finding | None = None


class Checker:
    """`announce` is told of each call before it is made, and whether that is on the device."""

    def __init__(self, device: str, timeout: float, announce: Callable[[OpCall, bool], None] | None) -> None:
        self._device, self._timeout, self._announce = device, timeout, announce

    def measure(self, call: OpCall) -> int | None:
        """The number of elements in the call's results on the host. None if the op refuses the call."""
        host = self._on_host(call)
        return sum(each.size for each in host.results.outputs if each is not None) if host else None

    def check(self, case: Case) -> Iterator[Outcome]:
        """The forward pass, and the backward one if there is one. Nothing for a variation that is invalid."""
        case = replace(
            case, call=adapter(case.call.framework, Replayer).without_dropout(case.call) or case.call
        )
        call: OpCall | None = case.call
        if case.form is not Form.RETURNED:
            plain = self._on_host(case.call)
            call = in_form(case, plain.results) if plain else None
        if call is None:
            return
        # On an accelerator, an index that is out of range may end the process instead of raising.
        host = None if self._device == _HOST else self._on_host(call)
        if case.variation and host is None and self._device != _HOST:
            return
        ran = self._run(call, self._device)
        if isinstance(ran, Exception):
            if host or not case.variation:
                yield _refused(call, ran)
            return
        forward = self._judged(case, ran, host)
        yield forward
        goes_on = case.backward and forward.status != "wrong" and traits_of(call.op).skip != RANDOM
        if goes_on and (call := backward_of(case, ran.call, ran.results)):
            yield from self._check_backward(case, call)

    def _check_backward(self, case: Case, call: OpCall) -> Iterator[Outcome]:
        ran = self._run(call, self._device)
        if isinstance(ran, DeviceCall):
            yield self._judged(case, ran, None)
        elif not isinstance(ran, NoBackward) and (not case.variation or self._on_host(call)):
            yield _refused(call, ran)

    def _judged(self, case: Case, ran: DeviceCall, host: DeviceCall | None) -> Outcome:
        fault = ran.stray_write() or (host and other_dtype(ran.call.output_dtypes, host.call.output_dtypes))
        if not fault:
            if not ran.results.outputs:
                return Outcome("unchecked", ran.call, "it returns no tensor")
            returned = as_returned(case, ran.call, ran.results)
            with REFERENCE.limited_to(self._timeout + _STARTING_SECONDS):
                judgement = _by_law(ran, *returned) or REFERENCE.judge(*returned)
            if not (fault := judgement.fault):
                reason = ": ".join(filter(None, (judgement.reason, judgement.detail)))
                return Outcome("unchecked" if judgement.score is None else "pass", ran.call, reason)
            is_random = traits_of(ran.call.op).random  # The host's draws say nothing of the device's.
            fault = _with_evidence_of(fault, case, ran.call, host.results if host and not is_random else None)
        return Outcome("wrong", ran.call, finding=finding_of(ran.call, ran.results, fault))

    def _on_host(self, call: OpCall) -> DeviceCall | None:
        ran = self._run(call, _HOST)
        return ran if isinstance(ran, DeviceCall) else None

    def _run(self, call: OpCall, device: str) -> DeviceCall | Exception:
        if self._announce:
            self._announce(call, device == self._device)
        run = DeviceCall(call, device)
        with time_limit(self._timeout):
            try:
                run.run()
            except Exception as error:
                if adapter(call.framework, Runtime).poisoned(device):
                    raise DeviceFailed(_first_line(error)) from error
                return error
        return run


def _by_law(ran: DeviceCall, call: OpCall, got: Results) -> Judgement | None:
    """For a random op. Of a few draws, all that can be asked is that each is possible."""
    traits = adapter(call.framework, Replayer).traits(call)
    opinion = opinion_on_random(call, traits, ran.first_output()) if traits.random else None
    judgement = opinion.on(call, got) if opinion else None
    return Judgement(0.0, detail=TOO_FEW) if judgement and judgement.detail == TOO_FEW else judgement


def _refused(call: OpCall, error: Exception) -> Outcome:
    if isinstance(error, NoReference):
        return Outcome("unchecked", call, ": ".join(filter(None, (error.reason, error.detail))))
    if isinstance(error, ValueError) and "no dense values" in str(error):
        return Outcome("unchecked", call, UNREADABLE)
    return Outcome("unsupported", call, _first_line(error))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:_LONGEST_ERROR]


def other_dtype(on_device: list[str], on_host: list[str]) -> Fault | None:
    """Later outputs are statistics and indices, whose dtypes differ among PyTorch's own devices."""
    got, expected = on_device[:1], on_host[:1]
    if got and expected and got != expected:
        return Fault("wrong", f"output 0 is {got[0]}, and {expected[0]} on the host")
    return None


def _with_evidence_of(fault: Fault, case: Case, call: OpCall, on_host: Results | None) -> Fault:
    """The fault that the judge found, as a repro of the call that was really made would show it."""
    if fault.evidence is None:  # A shape is wrong, so any values will do.
        expected = on_host.outputs[0] if on_host and on_host.outputs else None
        return (
            fault if expected is None else replace(fault, evidence=Evidence(call, expected, np.array(np.inf)))
        )
    worst = fault.worst
    if worst and case.form is not Form.RETURNED:
        worst = replace(worst, role="changed", position=call.changes[worst.position])
    return replace(fault, worst=worst, evidence=replace(fault.evidence, call=call))
