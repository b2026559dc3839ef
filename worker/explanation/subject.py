"""The op that is being explained: how to make a call of it, and who says whether that call was right."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.engine import auditing
from opscope.hooks.auditing.findings_log import OutcomeBuilder
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.suspects import Suspect
from opscope.hooks.auditing.trials.device_call import DeviceCall, function_of
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import REFERENCE_FAILED, NoReference, Replayer
from opscope.hooks.frameworks.switches import switches_of
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.op import Op
from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.recorder import running_recorder

Function = Callable[..., Any]


class Subject:
    """An op that is judged against a replay: of its reference, or else of itself."""

    has_reference = True
    """Without one, nothing but the kernel itself says which arguments it takes."""

    def __init__(self, suspect: Suspect, device: str) -> None:
        call, self.function, self._reference = suspect
        self.device = device
        self.named = self.function or function_of(call)
        """The function whose signature names the arguments."""
        call = adapter(call.framework, Replayer).without_dropout(call) or call
        self.call = replace(
            call,
            offsets=dict.fromkeys(range(len(call.inputs)), 0) | dict(call.offsets),
            switches=call.switches or switches_of(call.framework).read(),
        )

    def accepts(self, call: OpCall) -> bool:
        """Whether a forward call is valid. On an accelerator, one that is not may end the process."""
        try:
            self._replay(call)
        except NoReference as error:
            return error.reason != REFERENCE_FAILED
        return True

    def run(self, call: OpCall) -> DeviceCall:
        return self._on_device(call, self.function or function_of(call))

    def trial(self, call: OpCall) -> tuple[DeviceCall, Callable[[], Judgement]]:
        """Runs the call, and gives a function that judges that run."""
        ran = self.run(call)
        return ran, partial(self._judge, ran)

    def _replay(self, call: OpCall) -> None:
        REFERENCE.replay(call, self._reference)

    def _judge(self, ran: DeviceCall) -> Judgement:
        return REFERENCE.judge(ran.call, ran.results, self._reference)

    def _on_device(self, call: OpCall, function: Function) -> DeviceCall:
        switches, dtype = switches_of(call.framework), call.precision.get("autocast")

        def under_autocast(*args: Any, **kwargs: Any) -> Any:
            with switches.autocast(str(dtype), self.device):
                return function(*args, **kwargs)

        ran = DeviceCall(call, self.device, under_autocast if dtype else function, guards_all=False)
        with switches.in_force(call.switches):
            ran.run()
        if dtype:
            ran.call = replace(ran.call, precision={**ran.call.precision, "autocast": dtype})
        return ran


class AuditedOp(Subject):
    """A random op, or a custom one with no reference. The opinions on those need an audit of the call."""

    has_reference = False

    def accepts(self, call: OpCall) -> bool:
        if not call.custom:
            return super().accepts(call)
        self.run(call)
        return True

    def trial(self, call: OpCall) -> tuple[DeviceCall, Callable[[], Judgement]]:
        builder, function = OutcomeBuilder(), self.function or function_of(call)
        if call.custom:
            function = partial(_recorded, Op(call.op, call.function, call.framework, "custom"), function)
        with auditing(builder.apply, Filters.of(ops=call.op, phases=call.phase), {}):
            ran = self._on_device(call, function)
        outcome = builder.finish()
        judgement = Judgement(next((verdict.score for verdict in outcome.verdicts), None))
        if found := next((each for each in outcome.findings if each.kind == "wrong"), None):
            evidence = found.evidence and replace(found.evidence, call=ran.call)
            fault = Fault(found.kind, found.message, found.worst, found.excess, evidence)
            judgement = Judgement(found.excess or HIGHEST_SCORE, fault=fault)
        return ran, lambda: judgement


def subject_of(suspect: Suspect, device: str, usual: type[Subject] = Subject) -> Subject:
    call = suspect.call
    needs_an_opinion = call.custom or adapter(call.framework, Replayer).traits(call).random
    return (AuditedOp if needs_an_opinion and not suspect.reference else usual)(suspect, device)


def _recorded(op: Op, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    recorder = running_recorder()
    assert recorder
    return recorder.call(op, function, args, kwargs)
