"""Runs variants of the subject's call on the device and has them judged, within the time that there is."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.trials.notation import written_out
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.resizing import restrided
from opscope.hooks.tensors.formats import limits_of
from opscope.hooks.tensors.guards import bare, contiguous_strides, view_of
from opscope.worker.cases.runner import time_limit
from opscope.worker.explanation.subject import Subject

T = TypeVar("T")


class OutOfTime(Exception):
    pass


class Trial(NamedTuple):
    call: OpCall
    results: Results
    fault: Fault | None
    score: float
    bits: int
    """A hash of the results."""
    seconds: float
    """How long the device took."""


class Trials:
    """A trial that crashes or hangs ends this process. So each is announced first, under a label.

    The client then asks another process to go on, with that label among the `fatal` ones.
    """

    def __init__(self, subject: Subject, announce: Callable[[str], None], fatal: Collection[str]) -> None:
        self.subject, self.fatal, self._announce = subject, fatal, announce
        self.deadline = math.inf
        """On the monotonic clock. After it, asking for a trial raises `OutOfTime`."""
        self.longest = 0.0
        """The seconds after which a run counts as a hang. 0 is for ever."""
        self.problem = ""
        """Why the latest trial that had no verdict had none."""

    def accepts(self, call: OpCall, label: str = "") -> bool:
        label = label or written_out(call)
        if label in self.fatal:
            self.problem = "it ends its worker"
            return False
        self.problem = "its reference refuses it"
        return bool(self._guarded(label, lambda: self.subject.accepts(_forward_of(_settled(call)))))

    def runs(self, call: OpCall, label: str = "") -> Iterator[Trial]:
        """One run of the call after another. It ends only if the call cannot be made or judged."""
        label = label or written_out(call)
        if not self.accepts(call, label) or not (ready := self._guarded(label, lambda: self._fitted(call))):
            return
        judgements: dict[int, Judgement] = {}
        while True:
            began = time.monotonic()
            if not (made := self._guarded(label, lambda: self.subject.trial(ready))):
                return
            (ran, judge), seconds = made, time.monotonic() - began
            if (bits := _bits(ran.results)) not in judgements:
                judgements[bits] = judge()
            if (judgement := judgements[bits]).score is None:
                self.problem = ": ".join(filter(None, (judgement.reason, judgement.detail))) or "no verdict"
                return
            yield Trial(ran.call, ran.results, judgement.fault, judgement.score, bits, seconds)

    def _guarded(self, label: str, work: Callable[[], T]) -> T | None:
        """None if it raised, and left the device usable."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        self._announce(label)
        with time_limit(self.longest):
            try:
                return work()
            except Exception as error:
                if adapter(self.subject.call.framework, Runtime).poisoned(self.subject.device):
                    raise
                self.problem = f"{type(error).__name__}: {error}".partition("\n")[0]
                return None

    def _fitted(self, call: OpCall) -> OpCall:
        """For a backward call, with gradients like its own that fit its outputs as they are now."""
        call = _settled(call)
        if call.grad_outputs is None:
            return call
        forward = self.subject.run(_forward_of(call))
        gradients, layouts = dict(enumerate(call.grad_outputs)), dict(enumerate(call.grad_strides))
        fitted = [
            _gradient_for(output, gradients.get(n), layouts.get(n))
            for n, output in enumerate(forward.results.outputs)
        ]
        return replace(
            call,
            grad_outputs=[gradient for gradient, _ in fitted],
            grad_strides=[strides for _, strides in fitted],
            output_dtypes=forward.call.output_dtypes,
        )


def _forward_of(call: OpCall) -> OpCall:
    return replace(call, grad_outputs=None)


def _settled(call: OpCall) -> OpCall:
    """The call with the values that a device would see, where inputs or their elements share memory."""
    first = [call.repeats.get(position, position) for position in range(len(call.inputs))]
    return replace(
        call,
        inputs=[_as_laid_out(call.inputs[n], call.strides[n]) for n in first],
        strides=[tuple(call.strides[n]) for n in first],
    )


def _as_laid_out(array: Array, strides: tuple[int, ...]) -> Array:
    if tuple(strides) != contiguous_strides(array.shape):
        array = view_of(bare(array, strides), array.shape, strides, 0)
    return np.asarray(array, order="C")


def _gradient_for(
    output: Array | None, like: Array | None, strides: tuple[int, ...] | None
) -> tuple[Array | None, tuple[int, ...] | None]:
    if output is None or not limits_of(output.dtype):
        return None, None
    dense = contiguous_strides(output.shape)
    if like is None or not like.size:
        return np.zeros(output.shape, output.dtype), dense
    if like.ndim != output.ndim:
        return np.resize(like, output.shape).astype(output.dtype), dense
    strides = restrided(like.shape, strides, output.shape) if strides else dense
    for axis, length in enumerate(output.shape):
        like = like.take(np.arange(length), axis, mode="wrap")
    return _as_laid_out(like.astype(output.dtype), strides), strides


def _bits(results: Results) -> int:
    arrays = (*results.outputs, *results.changed.values())
    return hash(tuple(None if array is None else array.tobytes() for array in arrays))
