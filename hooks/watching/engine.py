"""One watch of the code that runs inside a block, on a worker or in the user's own process.

Training ──► Step ──► Watch ──► History, Spikes
                        └─────► Replays ──► an audit ──► WatchLog
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import get_ident
from typing import Any

from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.results import Finding, Outcome
from opscope.hooks.frameworks.registry import FRAMEWORKS, adapter, provides
from opscope.hooks.frameworks.training import Entry, Step, Training
from opscope.hooks.import_watch import when_imported
from opscope.hooks.ranks import launched_rank
from opscope.hooks.recording.recorder import own_recorder
from opscope.hooks.watching.history import History
from opscope.hooks.watching.log import UNEXPLAINED, Course, WatchLog
from opscope.hooks.watching.options import Options
from opscope.hooks.watching.replays import Replays
from opscope.hooks.watching.spikes import Spikes
from opscope.hooks.watching.tensorboard import TensorBoard

_MOST_EXPLAINED = 8
_FIRST_SPIKES = 3
_STEPS_PER_SPIKE = 500
"""Spikes earn audits at this rate after the first few, which bounds what a noisy run pays for them."""
_MOST_OVERFLOWS = 10  # In a row, and down to a scale below 1: scaling is then not what is wrong.
_MOST_EVENTS = 200

_watched: set[tuple[int, int]] = set()


class Halt(BaseException):
    """Ends the watched block. A program's `except Exception` does not swallow it."""


def is_taken() -> bool:
    """Whether a watch or a recorder has this thread's ops already."""
    return bool(own_recorder()) or (os.getpid(), get_ident()) in _watched


class Observer:
    """Whoever runs a watch."""

    def stepped(self) -> None: ...

    def found(self, findings: Sequence[Finding]) -> None:
        """They are new, and the run goes on."""

    def busy(self) -> AbstractContextManager[object]:
        """Entered while the run waits for an audit, or for a step to be saved."""
        return contextlib.nullcontext()


class Watch:
    def __init__(
        self,
        options: Options,
        references: Mapping[str, Callable[..., Any]],
        observer: Observer,
        init: str | None = None,
    ) -> None:
        self._options, self._observer, self._init = options, observer, init
        self._log, self._replays = WatchLog(init), Replays(references, options.quick)
        self._course, self._history, self._spikes = Course(), History(), Spikes()
        self._board: TensorBoard | None = None
        self._rank, self._folder = launched_rank(), Path.cwd()
        self._next_audit = 0 if options.every else math.inf
        self._overflows_in_a_row = self._explained = self._spikes_audited = 0
        self._halts = not options.keep_going
        self._is_sick = False
        """Whether the last step had a NaN or Inf, which then explains this one's."""
        self.unseen = self._log.unseen

    @contextlib.contextmanager
    def running(self, warm: bool = False) -> Iterator[None]:
        """Ends early, with no exception, at a NaN or Inf, unless the run is to keep going.

        With `warm` the reference process starts while the program is still setting up, and not at a fault.
        """
        with contextlib.suppress(Halt), contextlib.ExitStack() as stack:
            _watched.add(thread := (os.getpid(), get_ident()))
            stack.callback(_watched.discard, thread)
            if self._options.tensorboard and not (self._rank and self._rank.rank):
                self._board = TensorBoard(self._options.tensorboard, self._history)
                stack.callback(self._board.close)

            def follow(framework: str) -> None:
                stack.enter_context(adapter(framework, Training).follow(self))
                if warm:
                    REFERENCE.warm_up()

            for framework in filter(partial(provides, part=Training), FRAMEWORKS):
                stack.callback(when_imported(framework, partial(follow, framework)))
            try:
                yield
            finally:
                self._halts = False  # What is checked from here on has no update to come.

    def outcome(self) -> Outcome:
        return self._log.outcome()

    def course(self) -> Course:
        return replace(self._course, events=self._course.events[:], norms=self._history.form())

    def step(self, step: Step) -> None:
        self._course.steps += 1
        if step.overflowed and self._is_the_scalers(step):
            return
        self._history.add(step.number, step.loss, step.gradient_norm, step.norms)
        if self._board:
            self._board.add(step)
        if step.nonfinite:
            self._meet_fault(step)
        elif step.loss is not None:
            self._is_sick, self._overflows_in_a_row = False, 0
            self._audit_if_called_for(step, step.loss)
        self._observer.stepped()

    def spoiled(self, entry: Entry) -> None:
        if not self._is_sick:
            with self._observer.busy():
                self._log.add(self._replays.explain_write(entry), first=True)

    def _is_the_scalers(self, step: Step) -> bool:
        self._overflows_in_a_row += step.loss is not None
        if self._overflows_in_a_row >= _MOST_OVERFLOWS and (step.scale or 0) < 1 and step.nonfinite:
            self._log.note("The gradient scaler skipped every step until its scale was below 1.")
            return False
        self._course.overflows += 1
        return True

    def _meet_fault(self, step: Step) -> None:
        self._course.nonfinite += 1
        was_sick, self._is_sick = self._is_sick, True
        new = [] if was_sick else self._explain(step)
        if self._halts:
            self._course.halted = f"{step.nonfinite} in step {step.number}, so that update was not made"
            raise Halt(self._course.halted)
        if new:
            self._observer.found(new)

    def _explain(self, step: Step) -> list[Finding]:
        """Gives the findings that are new."""
        self._event(step, step.nonfinite)
        self._explained += 1
        if self._explained > _MOST_EXPLAINED:
            self.unseen(f"only the first {_MOST_EXPLAINED} bouts of NaN or Inf were traced to their op", "")
            return []
        with self._observer.busy():
            self._course.audits += 1
            new = self._log.add(self._replays.explain(step), first=True)
            if new and new[0].step == step.number:
                self._save(step, is_own=new[0].op != UNEXPLAINED)
        return new

    def _audit_if_called_for(self, step: Step, loss: float) -> None:
        spike = self._spikes.add(step.norms.holders, loss, step.gradient_norm)
        is_due = step.number >= self._next_audit
        if spike:
            self._course.spikes += 1
            self._event(step, spike)
        if is_due and (every := self._options.every):
            self._next_audit = (step.number // every + 1) * every
        elif not spike:
            return
        elif self._spikes_audited >= _FIRST_SPIKES + step.number // _STEPS_PER_SPIKE:
            self._log.note("Spikes came too often for each to be audited.")
            return
        self._spikes_audited += not is_due
        self._audit(step, is_due)

    def _audit(self, step: Step, was_asked_for: bool) -> None:
        with self._observer.busy():
            audit, shown, failure = self._replays.audited(step.replay, step.number)
        if shown and math.isfinite(step.gradient_norm):
            audit, failure = Outcome(), "its replay gave a NaN or Inf that the step itself did not"
        if failure:
            self.unseen(f"a step could not be audited: {failure}", "Audit the run itself with --steps")
        else:
            self._course.audits += 1
        if (was_asked_for or audit.findings or audit.lost) and (new := self._log.add(audit)):
            self._observer.found(new)

    def _save(self, step: Step, is_own: bool) -> None:
        """Under data parallelism every rank meets the NaN, and one that can't show it has nothing to add."""
        if self._options.repro is None or (
            self._rank and not (is_own or step.sharded) and math.isfinite(step.loss or 0)
        ):
            return
        name = f"step_{step.number}" + (f"_rank{self._rank.rank}" if self._rank else "")
        try:
            paths, lack = step.save(Path(self._options.repro, name), self._init)
        except Exception as error:
            paths, lack = [], f"Step {step.number} could not be saved ({error})."
        if paths:
            others = " and ".join(path.name for path in paths[1:])
            first = paths[0].relative_to(self._folder) if paths[0].is_relative_to(self._folder) else paths[0]
            note = f"Step {step.number} is saved in {first}, with {others}."
            # Every rank has a shard, and notes that are alike are told once.
            self._log.note(note.replace(name, f"step_{step.number}_rank*") if step.sharded else note)
        if lack:
            self._log.note(lack)

    def _event(self, step: Step, what: str) -> None:
        self._course.events.append({"step": step.number, "what": what})
        del self._course.events[:-_MOST_EVENTS]
