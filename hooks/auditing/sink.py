"""Has each record judged as it arrives, and then forgets it.

The program waits for each verdict. So memory holds one op at a time, beside the inputs that wait for their
backward pass, and a crash loses nothing that ran before it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opscope.hooks.auditing.compiled.regions import Regions, TwinCheck
from opscope.hooks.auditing.findings_log import FindingsLog
from opscope.hooks.auditing.gaps import BYPASSED, EARLIER_STEP, WHOLE_MODULE
from opscope.hooks.auditing.judgement import Fault, Manner
from opscope.hooks.auditing.opinions.selection import Selection
from opscope.hooks.auditing.record_check import Forward, RecordCheck, Twin, call_of, shapes_of
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.results import Finding, Verdict
from opscope.hooks.auditing.saved_inputs import SavedInputs
from opscope.hooks.auditing.suspects import Suspects
from opscope.hooks.auditing.tracking.corruption import CORRUPTED, Corruption, corruption_explains
from opscope.hooks.auditing.tracking.latent_loss import PrecisionLoss, PrecisionLosses
from opscope.hooks.auditing.tracking.nonfinite import Nonfinite, Taint
from opscope.hooks.auditing.tracking.underflow import Underflows
from opscope.hooks.auditing.user_references import key_for
from opscope.hooks.frameworks.graphs import RegionCall
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.frameworks.replayer import OPAQUE, Replayer
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.op import COMPILED
from opscope.hooks.ops.record import BACKWARD, FORWARD, NO_STORAGE, Record
from opscope.hooks.ops.traits import Traits, plain_name
from opscope.hooks.recording.sink import LiveCall, Sink
from opscope.hooks.tensors.formats import ENGINES, FLOAT16_BACKWARD, lowered_format


class AuditSink(Sink):
    values = waits = opens_regions = True

    def __init__(
        self,
        log: FindingsLog,
        saved_inputs: SavedInputs,
        references: Mapping[str, Callable[..., Any]],
        phases: Sequence[str] | None = None,
    ) -> None:
        self._log, self._saved_inputs, self._references = log, saved_inputs, references
        self._phases = phases or (FORWARD, BACKWARD)
        self._nonfinite, self._losses, self._corruption = Nonfinite(log), PrecisionLosses(), Corruption()
        self._regions = Regions(log, saved_inputs)
        self._twin: Twin | None = None  # That of the region whose forward pass is running.
        self._underflows = Underflows()
        self._opinions = Selection(log.note)
        self._forwards: dict[int | None, Forward] = {}
        self._released: deque[int | None] = deque()
        self._step = 0
        self._latest: Record | None = None  # While its values live, the next op's inputs need no new copy.
        self.unused_references = dict.fromkeys(references)
        """The keys that have named no op so far."""
        self.devices: set[str] = set()
        """Where ops ran."""
        self.suspects: Suspects | None = None
        """Set if the findings are to be explained."""

    def describe(self, header: Mapping[str, Any]) -> None:
        self._log.module_types(header["module_types"])

    def before(self, record: Record) -> None:
        if record.kind == COMPILED and record.phase == FORWARD:
            self._twin = Twin()
        self._opinions.before(record)
        if (forward := self._forwards.get(record.forward_id)) and forward.opinion:
            forward.opinion.before_backward()
        self._log.flush(record)

    def release(self, forward_id: int) -> None:
        self._released.append(forward_id)  # The garbage collector calls this, in the middle of anything.

    def note(self, text: str) -> None:
        self._log.note(text)

    def unseen(self, what: str, advice: str) -> None:
        self._log.unseen(what, advice)

    def bypassed(self, op: str) -> None:
        self._log.bypassed(op)

    def reference_for(self, record: Record) -> Callable[..., Any] | None:
        key = key_for(record, self._references)
        self.unused_references.pop(key or "", None)
        return self._references[key] if key else None

    def add(self, record: Record, call: LiveCall | None) -> None:
        if {entry.device for entry in (*record.outputs, *record.grad_inputs) if entry} == {NO_STORAGE}:
            return  # Nothing was computed.
        self._latest = record
        self._forget(record.step)
        forward = self._forwards.get(record.forward_id) if call is None else self._forward_of(record, call)
        if forward is None:
            self._log.verdict(record, None, EARLIER_STEP)
        elif record.phase in self._phases:
            forward.used = record.phase == BACKWARD
            self._check(record, forward)
        self._log.flush(record)

    def finish(self, returned: Callable[[], Iterable[Array]]) -> None:
        """`returned` gives the tensors that the target returned."""
        self._nonfinite.finish(returned)
        self._log.flush()

    def _forward_of(self, record: Record, live: LiveCall) -> Forward:
        call, reference = call_of(record), self.reference_for(record) or live.reference
        if record.kind == "module" and not reference:
            traits = Traits(skip=WHOLE_MODULE)
        elif not provides(record.framework, Replayer):
            traits = Traits(skip=OPAQUE)
        else:
            traits = adapter(record.framework, Replayer).traits(call)
            traits = replace(traits, skip="") if reference else traits
            traits = replace(traits, skip=BYPASSED) if record.bypassed else traits
        forward = Forward(
            call, traits, reference, shapes_of(record.inputs), self._nonfinite.taint_of(record.inputs)
        )
        forward.twin = self._twin
        if self.suspects is not None and record.kind != COMPILED:
            self.suspects.note(record, live, forward)
        if isinstance(live.function, RegionCall):
            forward.region, self._twin = live.function, None
        elif forward.twin and reference:
            forward.twin.references[record.function] = reference
        self._keep(record, live, forward)
        if record.differentiable and BACKWARD in self._phases:
            self._forwards[record.id] = forward

        self.devices.update(entry.device for entry in (*record.inputs, *record.outputs) if entry.summary)
        self._note_precision(record, traits)
        return forward

    def _keep(self, record: Record, live: LiveCall, forward: Forward) -> None:
        """Takes from a forward record's values what judging the call will need."""
        opinion = self._opinions.opinion_on(record, live, forward.call, forward.traits)
        forward.opinion = None if forward.reference or record.bypassed else opinion
        if record.differentiable and BACKWARD in self._phases:
            values = [
                (entry.content_id, value) for entry in record.inputs if (value := entry.value) is not None
            ]
            forward.saved = [self._saved_inputs.keep(key, value) for key, value in values]

    def _forget(self, step: int) -> None:
        # A program that keeps its losses keeps their graphs, long after their backward.
        if step > self._step:
            self._step = step
            self._released.extend([id for id, forward in self._forwards.items() if forward.used])
        while self._released:
            if forward := self._forwards.pop(self._released.popleft(), None):
                for kept in forward.saved:
                    self._saved_inputs.drop(kept)

    def _check(self, record: Record, forward: Forward) -> None:
        if forward.region and forward.twin:
            fault = self._regions.conclude(record, forward, forward.twin)
            self._corruption.follow(record, fault)
            if fault:
                self._nonfinite.disown(record)
        elif forward.twin and TwinCheck.suits(record):
            self._conclude(record, forward, self._checked(TwinCheck, record, forward))
        else:
            self._conclude(record, forward, self._checked(RecordCheck, record, forward))

    def _checked(self, check: type[RecordCheck], record: Record, forward: Forward) -> RecordCheck:
        is_origin = self._nonfinite.starts_at(record, forward.traits, forward.taint)
        manner = Manner.AT_ONCE if is_origin else Manner.IN_BLOCKS
        return check(record, forward, self._saved_inputs, partial(REFERENCE.judge, manner=manner))

    def _conclude(self, record: Record, forward: Forward, check: RecordCheck) -> None:
        judgement, op = check.judgement, plain_name(record.op)
        is_listed = not isinstance(check, TwinCheck)  # The region's own verdict stands for its twin's.
        corrupted = self._corruption.follow(record, judgement.fault)
        if corrupted and corruption_explains(check.call, judgement.fault):
            if is_listed:
                self._log.verdict(record, None, CORRUPTED)
            self._nonfinite.disown(record)
            return
        verdict = Verdict.at(record, judgement.score)
        if is_listed:
            self._log.verdict(record, judgement.score, judgement.reason, judgement.detail, judgement.share)
        for note in judgement.notes:
            self._log.note(note)
        # A float16 backward may overflow on its way, and a gradient scaler may be there for it.
        scalable = record.phase == BACKWARD and "float16" in forward.call.output_dtypes
        if (fault := judgement.fault) and not (scalable and fault.kind == "nonfinite"):
            number = self._log.fold(op, verdict, partial(self._finding, check, fault, forward))
            if forward.twin:
                forward.twin.wrong_op = number
            self._nonfinite.disown(record)
            return

        loss, key = None, self._underflows.follow(record, judgement.precision_loss)
        if (lossy := judgement.precision_loss) and not corrupted:
            loss = PrecisionLoss(lossy, partial(self._log.fold, key, verdict, partial(check.finding, lossy)))
        self._losses.follow(record, forward.traits, loss)
        saved = forward.taint if record.phase == BACKWARD else Taint()
        self._nonfinite.follow(record, forward.traits, saved, verdict, check.nonfinite)

    def _finding(self, check: RecordCheck, fault: Fault, forward: Forward) -> Finding:
        finding = check.finding(fault)
        return finding if self.suspects is None else self.suspects.add(finding, check.call, forward)

    def _note_precision(self, record: Record, traits: Traits) -> None:
        if dtype := record.precision.get("autocast"):
            self._log.note(f"Autocast to {dtype} was on: each op was judged at the precision that it chose.")
        dtypes = {entry.dtype for entry in record.outputs}
        if "float32" in dtypes and lowered_format(record.precision, traits.engine):
            self._log.note(f"Float32 {_allowed(record.precision)}, and were judged at it.")
        format = lowered_format(record.precision, FLOAT16_BACKWARD)
        if format and traits.engine and record.differentiable and "float16" in dtypes:
            self._log.note(
                f"The backward of float16 products was allowed {format.name}, and was judged at it."
            )


def _allowed(settings: Mapping[str, Any]) -> str:
    """All that the settings lower, so that a device's defaults make one note."""
    engines: dict[str, list[str]] = {}
    for engine, ops in ENGINES.items():
        if format := lowered_format(settings, engine):
            engines.setdefault(format.name, []).append(ops)
    return ", ".join(f"{' and '.join(ops)} were allowed {name}" for name, ops in engines.items())
