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

from opscope.client.report.coverage import why_nothing_was_checked
from opscope.client.report.report import Report
from opscope.hooks.auditing.engine import auditing
from opscope.hooks.auditing.findings_log import OutcomeBuilder
from opscope.hooks.auditing.user_references import References, check_references
from opscope.hooks.recording.filters import Filters
from opscope.worker.user_code.wire import named


@contextlib.contextmanager
def audit(
    *,
    references: References | None = None,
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
    """
    filters = Filters.of(ops=ops, modules=modules, phases=phases, level=level, steps=steps, ranks=ranks)
    check_references(references := references or {})
    functions = {op: _found(given) if isinstance(given, str) else given for op, given in references.items()}
    builder, pid = OutcomeBuilder(), os.getpid()
    report = Report(builder.outcome, stopped="the audit is still running")
    try:
        with auditing(builder.apply, filters, functions) as run:
            yield report
    except BaseException as error:
        report.stopped = traceback.format_exception_only(error)[0].partition("\n")[0]
        raise
    finally:
        outcome = builder.finish()
    outcome.last_op, report.stopped = "", None
    report.device = outcome.device = _accelerator_among(run.devices)
    if not outcome.checked and os.getpid() == pid:
        report.stopped = why_nothing_was_checked(outcome, filters)
        warnings.warn(f"opscope: {report.stopped}", RuntimeWarning, stacklevel=3)


def _accelerator_among(devices: set[str]) -> str:
    return min(devices - {"cpu"} or devices, default="")


def _found(name: str) -> Callable[..., Any]:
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
