"""Chooses the opinion for each call of an audit that has no reference of the user's."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np

from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.auditing.opinions.distribution import judge_draws
from opscope.hooks.auditing.opinions.dropout import DropoutOpinion
from opscope.hooks.auditing.opinions.hand_written import HandWritten
from opscope.hooks.auditing.opinions.opinion import Opinion
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.frameworks.opinions import Opinions, ShippedReference
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.frameworks.replayer import NoReference
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.record import FORWARD, Record
from opscope.hooks.ops.traits import RANDOM, Traits
from opscope.hooks.recording.sink import LiveCall
from opscope.hooks.tensors.formats import limits_of


class Selection:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._passed: set[Hashable] = set()
        self._random_states: dict[int, object] = {}
        """As each custom op that is running found it."""

    def before(self, record: Record) -> None:
        if record.phase == FORWARD and record.kind == "custom" and provides(record.framework, Opinions):
            self._random_states[record.id] = adapter(record.framework, Opinions).random_state(record)

    def forget(self, record: Record) -> None:
        """In place of `opinion_on`, for a call that will not be judged."""
        self._random_states.pop(record.id, None)

    @np.errstate(all="ignore")
    def opinion_on(self, record: Record, live: LiveCall, call: OpCall, traits: Traits) -> Opinion | None:
        """For a forward record that has just been made. `call` is still without its inputs."""
        random_state = self._random_states.pop(record.id, None)
        if not (traits.random or record.kind == "custom") or not provides(record.framework, Opinions):
            return None
        inputs = [value for entry in record.inputs if (value := entry.value) is not None]
        outputs = [value for entry in record.outputs if (value := entry.value) is not None]
        if not outputs or len(inputs) + len(outputs) < len(record.inputs) + len(record.outputs):
            return None
        opinions = adapter(record.framework, Opinions)
        if record.kind == "custom":
            rerun = opinions.rerun(record, live, random_state) if record.differentiable else None
            hand_written = HandWritten(rerun, outputs, self._note, self._passed) if rerun else None
            try:
                shipped = opinions.shipped_reference(record, live)
            except NoReference as error:
                return _Refused(error.reason, error.detail)
            return _Shipped(shipped, hand_written) if shipped else hand_written
        return opinion_on_random(replace(call, inputs=inputs), traits, outputs[0])


def opinion_on_random(call: OpCall, traits: Traits, output: Array) -> Opinion | None:
    """For a call of an op with the trait `random`, whose forward gave `output`. None if it drew nothing."""
    if traits.skip == RANDOM:
        return _Drawn()
    dropout = adapter(call.framework, Opinions).dropout(call)
    if dropout and output.size and limits_of(output.dtype) and output.shape == call.inputs[0].shape:
        return DropoutOpinion(dropout, call.inputs[0], output)
    return None


class _Drawn(Opinion):
    def judge(self, call: OpCall, got: Results) -> Judgement | None:
        draw, results = (
            None if call.backward else adapter(call.framework, Opinions).draw(call),
            got.outputs[0],
        )
        return judge_draws(draw, results) if draw and results is not None else None


@dataclass(frozen=True, slots=True)
class _Refused(Opinion):
    reason: str
    detail: str

    def judge(self, call: OpCall, got: Results) -> Judgement | None:
        return Judgement(reason=self.reason, detail=self.detail)


@dataclass(frozen=True, slots=True)
class _Shipped(Opinion):
    reference: ShippedReference
    hand_written: HandWritten | None
    """For the backward of a call that the reference does not cover."""

    def judge(self, call: OpCall, got: Results) -> Judgement | None:
        given = slice(self.reference.outputs)
        if call.grad_outputs is None:
            return REFERENCE.judge(call, replace(got, outputs=got.outputs[given]), self.reference.function)
        shortened = replace(call, grad_outputs=call.grad_outputs[given])
        judgement = REFERENCE.judge(shortened, got, self.reference.function)
        return (
            self.hand_written.judge(call, got) if judgement.score is None and self.hand_written else judgement
        )

    def before_backward(self) -> None:
        if self.hand_written:
            self.hand_written.before_backward()
