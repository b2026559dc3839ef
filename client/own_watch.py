"""Watches a training run in this process, with no cluster."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from opscope.client.exchange import Exchange
from opscope.client.in_process import callables, of_all_ranks, why_stopped
from opscope.client.report.watch_report import WatchReport
from opscope.client.report.wording import describe
from opscope.hooks.auditing.results import Finding, Outcome
from opscope.hooks.auditing.user_references import References
from opscope.hooks.files import FilePath
from opscope.hooks.watching.engine import Observer, Watch, is_taken
from opscope.hooks.watching.log import Course
from opscope.hooks.watching.options import REPRO_FOLDER, Options

_RUNNING = "the watch is still running"
_TAKEN = "nothing was checked: a watch, an audit or a capture was running already, and has this block's ops"


@contextlib.contextmanager
def watch(
    *,
    every: int | None = None,
    keep_going: bool = False,
    repro: FilePath | None = REPRO_FOLDER,
    tensorboard: FilePath | None = None,
    references: References | None = None,
    quick: bool = False,
) -> Iterator[WatchReport]:
    """Checks the loss and the gradients of each step that this thread trains, at almost no cost.

        with watch() as report:
            train()
        assert not report.findings, report

    At the first NaN or Inf it audits a replay of that step, saves the step in the folder `repro`, and ends
    the block before the weights are updated. With `keep_going` the run goes on as it would have. A step with
    a spike is audited too, and so is one in `every`. `references` and `quick` are those of the audits.
    """
    options = Options.of(
        every=every, keep_going=keep_going, quick=quick, repro=repro, tensorboard=tensorboard
    )
    caller = sys._getframe(2)
    name = f"watch/{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    del caller
    own = OwnWatch(name, options, references or {})
    with own.running():
        yield own.report
    if os.getpid() != own.pid:
        return
    if own.halted:  # The program may never look at the report, and must not seem to have finished.
        print(own.report, file=sys.stderr)
    elif not own.report.checked:
        warnings.warn(f"opscope: {own.report.stopped}", RuntimeWarning, stacklevel=3)


def announce(findings: Sequence[Finding]) -> None:
    """A run may go on for days after a finding."""
    for finding in findings:
        print(f"opscope: {describe(finding)}", file=sys.stderr, flush=True)


class OwnWatch(Observer):
    """In a job with ranks, its report is that of all the ranks that run a watch of this `name`."""

    def __init__(self, name: str, options: Options, references: References, init: str | None = None) -> None:
        self._watch, self._exchange = Watch(options, callables(references), self, init), Exchange(name)
        self.pid = os.getpid()
        self.report = WatchReport(Outcome(), Course(), _RUNNING)
        self.ranks: list[int] = []
        """Once it has ended, those that the report covers. Empty if the process met no others."""
        self.halted = False
        self.on_finding: Callable[[WatchReport], None] = lambda report: None

    @contextlib.contextmanager
    def running(self, warm: bool = False) -> Iterator[None]:
        if is_taken():
            self.report.stopped = _TAKEN
            yield
            return
        stopped = ""
        try:
            with self._exchange.watching(), self._watch.running(warm):
                yield
        except BaseException as error:
            stopped = why_stopped(error)
            raise
        finally:
            if os.getpid() == self.pid:
                self._conclude(self._watch.outcome(), stopped)

    def stepped(self) -> None:
        self._exchange.show_progress()

    def found(self, findings: Sequence[Finding]) -> None:
        announce(findings)
        self._show(self._watch.outcome(), _RUNNING)
        self.on_finding(self.report)

    def busy(self) -> AbstractContextManager[object]:
        return self._exchange.showing_progress()

    def _conclude(self, outcome: Outcome, stopped: str) -> None:
        if membership := self._exchange.membership:
            wanted = list(range(membership.world_size))
            arrived = self._exchange.trade(outcome, stopped, wanted)
            self.ranks = sorted(arrived)
            outcome, stopped = of_all_ranks(arrived, wanted)
        self._show(outcome, stopped)

    def _show(self, outcome: Outcome, stopped: str) -> None:
        course = self._watch.course()
        self.halted = bool(course.halted)
        vars(self.report).update(vars(WatchReport(outcome, course, stopped)))
