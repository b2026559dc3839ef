"""Has each record judged as it arrives, and then forgets it.

The program waits for each verdict. So memory holds one op at a time, beside the inputs that wait for their
backward pass, and a crash loses nothing that ran before it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opscope.hooks.adapters import adapter, provides
from opscope.hooks.adapters.replayer import OPAQUE, RANDOM, NoReference, Replayer
from opscope.hooks.finding import Finding, Verdict
from opscope.hooks.judge.birth import birth_in
from opscope.hooks.judge.judgement import Fault, Judgement
from opscope.hooks.judge.op_table import Traits, plain_name, traits_of
from opscope.hooks.judge.pair import paired
from opscope.hooks.judge.precision import limits_of
from opscope.hooks.op_call import Array, OpCall, Results
from opscope.hooks.record import BACKWARD, FORWARD, Entry, Record
from opscope.hooks.sink import LiveCall, Sink
from opscope.worker.audit.calls import Unreadable, backward_of, call_of, forward_results, values_of
from opscope.worker.audit.ledger import Ledger, finding_of
from opscope.worker.audit.nonfinite import Nonfinite, Taint
from opscope.worker.audit.reference import REFERENCE
from opscope.worker.audit.risks import Risk, Risks
from opscope.worker.audit.waiting import Ticket, Waiting

Function = Callable[..., Any]

_GARBAGE = 1e15
_SETTINGS = {"bf16_conv": "bfloat16 convolutions", 
    "tf32_matmul": "TF32 matmuls",
    "tf32_conv": "TF32 convolutions",
    "bf16_matmul": "bfloat16 matmuls",
}


@dataclass(slots=True)
class _Forward:
    """What judging a call's backward needs from its forward."""

    call: OpCall
    """Without its inputs."""
    traits: Traits
    reference: Function | None
    inputs: Sequence[Entry]
    """Without their values."""
    taint: Taint
    tickets: list[Ticket] = field(default_factory=list)
    used: bool = False


class AuditSink(Sink):
    values = True

    def __init__(
        self,
        ledger: Ledger,
        waiting: Waiting,
        device: str,
        references: Mapping[str, Function],
        phases: Sequence[str] | None = None,
    ) -> None:
        self._ledger, self._waiting, self._device, self._references = ledger, waiting, device, references
        self._phases = phases or (FORWARD, BACKWARD)
        self._nonfinite = Nonfinite(ledger)
        self._risks = Risks()
        self._forwards: dict[int, _Forward] = {}
        self._released: deque[int] = deque()
        self._step = 0
        self._garbage = False
        self._last_op = ""
        self.ops: set[str] = set()
        """The names of the ops that ran."""
        self.device_kinds: set[str] = set()
        """Where they ran."""

    def before(self, record: Record) -> None:
        self._last_op = f"{record.name} at {record.file}:{record.line}"
        self._ledger.flush(self._last_op)

    def release(self, forward_id: int) -> None:
        self._released.append(forward_id)  # The garbage collector calls this, in the middle of anything.

    def note(self, text: str) -> None:
        self._ledger.note(text)

    def add(self, record: Record, call: LiveCall | None) -> None:
        self._forget(record.step)
        if record.phase == FORWARD:
            forward = self._forward_of(record, call)
        elif (forward := self._forwards.get(-1 if record.forward_id is None else record.forward_id)) is None:
            self._ledger.verdict(record, None, "its forward inputs are gone")
            return
        forward.used = record.phase == BACKWARD
        if record.phase in self._phases:
            self._examine(record, forward)
        self._ledger.flush(f"{record.name} at {record.file}:{record.line}")

    def finish(self, returned: Callable[[], Iterable[Array]]) -> None:
        """`returned` gives the tensors that the target returned."""
        self._nonfinite.finish(returned)
        self._ledger.flush("")

    def _forward_of(self, record: Record, live: LiveCall | None) -> _Forward:
        call = call_of(record)
        known = provides(record.framework, Replayer)
        traits = adapter(record.framework, Replayer).traits(call) if known else traits_of(record.op)
        if record.kind == "collective":
            traits = replace(traits, skip="collective")
        elif reference := self._references.get(record.op) or (live and live.reference):
            traits = replace(traits, skip="")
        elif not known or record.kind == "module":
            traits = replace(traits, skip=OPAQUE)
        inputs = [Entry(entry.shape, entry.strides, entry.dtype, entry.device) for entry in record.inputs]
        forward = _Forward(
            call, traits, None if traits.skip else reference, inputs, self._nonfinite.taint_of(record.inputs)
        )
        if record.differentiable and BACKWARD in self._phases:
            values = [
                (entry.content_id, value) for entry in record.inputs if (value := entry.value) is not None
            ]
            forward.tickets = [self._waiting.keep(key, value) for key, value in values]
            self._forwards[record.id] = forward

        self.ops.add(record.op)
        self.device_kinds.update(
            entry.device.partition(":")[0] for entry in (*record.inputs, *record.outputs)
        )
        self._note_precision(record, traits)
        return forward

    def _forget(self, step: int) -> None:
        if (
            step != self._step
        ):  # A program that keeps its losses keeps their graphs, long after their backward.
            self._step = step
            self._released.extend([id for id, forward in self._forwards.items() if forward.used])
        while self._released:
            if forward := self._forwards.pop(self._released.popleft(), None):
                for ticket in forward.tickets:
                    self._waiting.drop(ticket)

    def _examine(self, record: Record, forward: _Forward) -> None:
        try:
            call, got = self._with_values(record, forward)
        except NoReference as error:
            call, got, judgement = (
                forward.call,
                Results(),
                Judgement(reason=error.reason, detail=error.detail),
            )
        else:
            judgement = self._judge(call, got, forward)

        def finding(choose: Callable[[Judgement], Fault | None]) -> Finding | None:
            """Few judgements become findings, so only those are made again with their tensors."""
            fault = choose(judgement) and (choose(self._judge(call, got, forward, True)) or choose(judgement))
            if fault is None:  # A NaN or Inf of an op that was not replayed, or that only moves values.
                births = (birth_in(call, pair) for pair in paired(call, got, got))
                fault = next(filter(None, births), None)
            return fault and finding_of(record, forward.inputs, fault)

        if self._garbage and _takes_garbage(call):
            self._ledger.verdict(record, None, "its input is a wrong op's garbage")
            self._nonfinite.disown(record)
        else:
            verdict = self._ledger.verdict(record, judgement.score, judgement.reason, judgement.detail)
            self._conclude(record, forward, judgement, verdict, finding)

    def _conclude(
        self,
        record: Record,
        forward: _Forward,
        judgement: Judgement,
        verdict: Verdict,
        finding: Callable[[Callable[[Judgement], Fault | None]], Any],
    ) -> None:
        op, fault = plain_name(record.op), judgement.fault
        # A float16 backward formula may overflow on its way, and a gradient scaler may be there for it.
        scalable = record.phase == BACKWARD and "float16" in forward.call.output_dtypes
        if fault and not (fault.kind == "nonfinite" and scalable):
            self._ledger.fold(op, verdict, lambda: finding(lambda found: found.fault))
            self._nonfinite.disown(record)
            self._garbage |= bool(fault.worst and abs(fault.worst.got) > _GARBAGE > abs(fault.worst.expected))
            return
        def report_loss() -> None:
            self._ledger.fold((op, record.file, record.line), verdict, lambda: finding(lambda found: found.loss))

        loss = judgement.loss
        if loss and not loss.waits_for:
            report_loss()
        self._risks.follow(record, forward.traits, Risk(loss.waits_for, report_loss) if loss and loss.waits_for else None)
        saved = forward.taint if record.phase == BACKWARD else Taint()
        self._nonfinite.follow(
            record, forward.traits, saved, verdict, lambda: finding(lambda found: found.fault or found.birth)
        )

    def _with_values(self, record: Record, forward: _Forward) -> tuple[OpCall, Results]:
        if record.error or record.caveat:
            raise NoReference(record.caveat or "it raised", record.error or "")
        try:
            if record.phase == FORWARD:
                return replace(forward.call, inputs=values_of(record.inputs)), forward_results(record)
            if len(forward.tickets) < len(forward.inputs):
                raise Unreadable
            inputs = [self._waiting.read(ticket) for ticket in forward.tickets]
            return backward_of(replace(forward.call, inputs=inputs), record)
        except Unreadable:
            raise NoReference("a tensor has no dense values") from None
        except OSError as error:
            raise NoReference("its inputs could not be kept", str(error)) from None

    def _judge(self, call: OpCall, got: Results, forward: _Forward, evidence: bool = False) -> Judgement:
        if forward.traits.skip:
            return Judgement(reason=forward.traits.skip)
        replayer = adapter(call.framework, Replayer)
        if forward.traits.drops and (steady := replayer.without_dropout(call)):
            try:
                call, got = steady, replayer.rerun(steady.mapped(lambda array: array.copy("K")), self._device)
            except Exception as error:
                return Judgement(reason=RANDOM, detail=f"it could not be run again without dropout: {error}")
        return REFERENCE.judge(call, got, forward.reference, evidence=evidence)

    def _note_precision(self, record: Record, traits: Traits) -> None:
        if dtype := record.precision.get("autocast"):
            self._ledger.note(
                f"Autocast to {dtype} was on: each op was judged at the precision that it chose."
            )
        for setting, what in _SETTINGS.items():
            if traits.engine and setting.endswith(traits.engine) and record.precision.get(setting):
                self._ledger.note(f"{what} were allowed: float32 ones were judged at that precision.")


def _takes_garbage(call: OpCall) -> bool:
    """Whether an input holds a value that no kernel can be expected to square."""
    arrays = (array for array in (*call.inputs, *(call.grad_outputs or ())) if array is not None)
    return any((np.isfinite(a) & (np.abs(a) > _GARBAGE)).any() for a in arrays if limits_of(a.dtype))
