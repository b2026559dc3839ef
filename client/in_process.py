"""Audits in this process, with no cluster."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opscope.client.errors import lost_a_peer
from opscope.client.exchange import Exchange
from opscope.client.explaining import explain_apart
from opscope.client.jobs.explain import budget_seconds
from opscope.client.report.coverage import why_nothing_was_checked
from opscope.client.report.report import Report
from opscope.client.report.wording import listing
from opscope.hooks.auditing.engine import accelerator_among, auditing
from opscope.hooks.auditing.findings_log import OutcomeBuilder, Update
from opscope.hooks.auditing.ranks.merge import merged
from opscope.hooks.auditing.results import Outcome
from opscope.hooks.auditing.suspects import Suspects
from opscope.hooks.auditing.user_references import References, check_references
from opscope.hooks.recording.bypass import bypass_names
from opscope.hooks.recording.filters import Filters
from opscope.worker.user_code.wire import named

_ON_EVERY_RANK = "Run the same audit on every rank, or choose some with `ranks`"
_DIED_OR_HANGS = "It has died, or is stuck. The launcher's output may say why"
_INTERRUPTED = "interrupted"


@contextlib.contextmanager
def audit(
    *,
    references: References | None = None,
    quick: bool = False,
    explain: bool = False,
    bypass: str | Iterable[str] | None = None,
    init: str | os.PathLike[str] | None = None,
    ops: str | Iterable[str] | None = None,
    modules: str | Iterable[str] | None = None,
    phases: str | Iterable[str] | None = None,
    level: str = "op",
    steps: int | Iterable[int] | None = None,
    ranks: int | Iterable[int] | None = None,
) -> Iterator[Report]:
    """Judges each op that this thread runs inside the block against a float64 replay in a clean process.

        with audit(references={"my::rms": plain_rms}, steps=[2]) as report:
            train()
        assert report.complete and not report.findings, report

    The arguments are those of `Client.audit`. Inside the block, and after an exception has left it, the
    report has the findings so far and is not `complete`. A block in which nothing was checked warns.
    `init` is the file that registered this process's device or kernels: repros and `explain` run it first.
    In a job with ranks, every rank that runs the block ends it with one report for them all.
    """
    filters = Filters.of(ops=ops, modules=modules, phases=phases, level=level, steps=steps, ranks=ranks)
    caller = sys._getframe(2)
    name = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    own = OwnAudit(name, filters, references or {}, bypass, quick=quick, explain=explain)
    del caller
    with own.running(None if init is None else os.path.abspath(init)):
        yield own.report
    if own.report.stopped and not own.report.checked and os.getpid() == own.pid:
        warnings.warn(f"opscope: {own.report.stopped}", RuntimeWarning, stacklevel=3)


class OwnAudit:
    """In a job with ranks, its report is that of all the ranks that run an audit of this `name`."""

    def __init__(
        self,
        name: str,
        filters: Filters,
        references: References,
        bypass: str | Iterable[str] | None = None,
        *,
        quick: bool = False,
        explain: bool = False,
    ) -> None:
        if explain:
            budget_seconds()
        self._suspects = Suspects() if explain else None
        self._bypass, self._quick = bypass_names(bypass), quick
        self._references = callables(references)
        self._filters, self._builder, self._exchange = filters, OutcomeBuilder(), Exchange(name)
        self.pid = os.getpid()
        self.report = Report(self._builder.outcome, stopped="the audit is still running")
        self.ranks: list[int] = []
        """Once it has ended, those that the report covers. Empty if the process met no others."""
        self.handed_over = False
        """Whether another rank reports for this one."""

    @contextlib.contextmanager
    def running(self, init: str | None = None, *, one_report: bool = False) -> Iterator[None]:
        """`init` is the file that this process ran first, for repros and for explaining.

        With `one_report`, the process ends after the block, and only the lowest rank needs the report.
        """
        self._builder.outcome.init = init
        stopped, devices, suspects = "", set[str](), self._suspects
        try:
            with (
                self._exchange.watching(),
                auditing(
                    self._take,
                    self._filters,
                    self._references,
                    self._bypass,
                    quick=self._quick,
                    suspects=self._suspects,
                ) as run,
            ):
                devices = run.devices
                yield
        except BaseException as error:
            stopped = why_stopped(error)
            suspects = None if isinstance(error, KeyboardInterrupt) else suspects
            raise
        finally:
            if os.getpid() == self.pid:
                own = self._builder.finish()
                own.device, own.last_op = accelerator_among(devices), own.last_op if stopped else ""
                try:
                    if suspects:
                        explain_apart(own, suspects, self._exchange.show_progress)
                finally:
                    self._conclude(own, stopped, one_report)

    def _take(self, update: Update) -> None:
        self._builder.apply(update)
        self._exchange.show_progress()

    def _conclude(self, own: Outcome, stopped: str, one_report: bool) -> None:
        if (membership := self._exchange.membership) is None:
            whole = merged({0: own}, ranked=False)
        else:
            wanted = [rank for rank in range(membership.world_size) if self._filters.keeps_rank(rank)]
            # Rank 0 may serve the store, and so has to stay.
            if one_report and membership.rank not in (0, *wanted[:1]) and _can_leave(own, stopped):
                self.handed_over = self._exchange.hand_over(own, stopped, min(wanted, default=0))
                arrived = {membership.rank: (own, stopped)}
            else:
                arrived = self._exchange.trade(own, stopped, wanted)
                self.ranks = sorted(arrived)
            whole, stopped = of_all_ranks(arrived, wanted)
        if not stopped and not whole.checked:
            stopped = why_nothing_was_checked(whole, self._filters)
        vars(self.report).update(vars(Report(whole, stopped=stopped or None)))


def why_stopped(error: BaseException) -> str:
    said = traceback.format_exception_only(error)[0].partition("\n")[0]
    return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else said


def _can_leave(own: Outcome, stopped: str) -> bool:
    """Whether the lowest rank is likely to report. One that waits for this rank on an accelerator hangs."""
    return not stopped or (own.device == "cpu" and not _is_an_effect(stopped))


def _is_an_effect(stopped: str) -> bool:
    """A launcher interrupts the other ranks when one fails."""
    return stopped == _INTERRUPTED or lost_a_peer(stopped)


def of_all_ranks(arrived: dict[int, tuple[Outcome, str]], wanted: list[int]) -> tuple[Outcome, str]:
    """One outcome, and why the job stopped, if it did."""
    whole = merged({rank: outcome for rank, (outcome, _) in arrived.items()})
    failed = sorted((_is_an_effect(reason), rank, reason) for rank, (_, reason) in arrived.items() if reason)
    if missing := listing([str(rank) for rank in wanted if rank not in arrived]):
        whole.unseen[f"no audit arrived from rank {missing}"] = _DIED_OR_HANGS if failed else _ON_EVERY_RANK
    if not failed:
        return whole, ""
    is_an_effect, rank, reason = failed[0]
    whole.last_op = arrived[rank][0].last_op
    cause = f"rank {missing} died or hangs, and then " if missing and is_an_effect else ""
    return whole, f"{cause}rank {rank}: {reason}"


def callables(references: References) -> dict[str, Callable[..., Any]]:
    check_references(references)
    return {op: function_named(f) if isinstance(f, str) else f for op, f in references.items()}


def function_named(name: str) -> Callable[..., Any]:
    """The function called `package.module.function`, `module:function` or `file.py:function`."""
    file, colon, function = name.rpartition(":")
    if not (colon and file.endswith(".py")):
        return named(name)
    path = os.path.abspath(os.path.expanduser(file))
    sys.path.insert(0, os.path.dirname(path))  # It may import its neighbours, as it could on a worker.
    try:
        names = runpy.run_path(path)
    finally:
        sys.path.remove(os.path.dirname(path))
    if not callable(found := names.get(function)):
        raise AttributeError(f"{file} has no function {function!r}")
    return found  # type: ignore[no-any-return]
