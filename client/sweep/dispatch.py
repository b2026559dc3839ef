"""Sends each cell as one request, so that a crash or a hang costs that cell alone.

A cell whose worker died is sent once more, and then announces each call before making it. That names the
call. It also clears an op that died of what an earlier one did to the process's memory.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opscope.client.cases.explaining import explained
from opscope.client.cases.spread import OVERHEAD_SECONDS, spread
from opscope.client.client import Client
from opscope.client.errors import OpscopeError, RemoteError, WorkerCrashed
from opscope.client.future import RequestFuture
from opscope.client.jobs.revival import revived
from opscope.client.report import wording
from opscope.client.report.explanation import explanation_form
from opscope.client.request import Request
from opscope.client.sweep.support import Support
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Evidence, Finding
from opscope.hooks.auditing.trials.notation import written_out
from opscope.hooks.ops.call import OpCall, Results
from opscope.worker.cases.case import TIMEOUT_SIGNAL
from opscope.worker.cases.finding import finding_of
from opscope.worker.sweep.cell import Cell, DeviceFailed

_EXPLAIN = Request("explain", None)


class Arrival(NamedTuple):
    cell: Cell
    support: Support
    finding: Finding | None = None
    error: OpscopeError | None = None
    """Set if the work was lost."""
    init: str | None = None
    """The file that the finding's worker ran first."""


class _Retry:
    def __init__(self, death: str) -> None:
        self.death = death
        self.calls = 0
        self.last: dict[str, Any] = {}

    def note(self, event: dict[str, Any]) -> None:
        self.calls += event["on_device"]
        self.last = event


def dispatch(
    client: Client, cells: Mapping[Cell, str], timeout: float, explains: bool = False
) -> Iterator[Arrival]:
    """Gives each cell's result as it arrives. `cells` has the fingerprint of each.

    A failure that is to be explained is not shrunk first, since that would hide what it depends on.
    """
    waiting = deque(cells)
    retries: dict[Cell, _Retry] = {}

    def submit(cell: Cell) -> RequestFuture:
        patient = client.options(timeout=OVERHEAD_SECONDS + timeout * max(10, 4 * len(cell.recorded)))
        return patient.submit_sweep(
            cell, timeout, retries[cell].note if cell in retries else None, shrinks=not explains
        )

    for cell, fields, place in spread(client, waiting, submit):
        blank = Support(cell.op, cell.dtype, "unchecked", fingerprint=cells[cell], **place)
        if not isinstance(fields, OpscopeError):
            finding, call = revived(fields.pop("finding", None)), fields.pop("call", None)
            found = explained(client, finding, call, place, _EXPLAIN) if finding and explains else [finding]
            for each in found:
                yield _arrival(cell, blank, fields, each, retries.get(cell))
        elif not (death := _death(fields, timeout)):
            yield _lost(cell, blank, fields)
        elif cell not in retries:
            retries[cell] = _Retry(death)
            waiting.appendleft(cell)
        elif retries[cell].last:
            yield _crash(cell, blank, death, retries[cell])
        else:
            yield _lost(cell, blank, fields)


def _arrival(
    cell: Cell, blank: Support, fields: dict[str, Any], finding: Finding | None, retry: _Retry | None
) -> Arrival:
    init, lost = fields.pop("init"), fields.pop("lost", False)
    support = replace(blank, **fields)
    if lost:
        return Arrival(cell, replace(support, fingerprint=""), error=OpscopeError(support.message))
    if finding:
        lines = [
            f"{label:8} {text}"
            for label, text in wording.facts(finding)
            if label not in ("tensors", "smallest")
        ]
        message = f"{finding.phase}: {wording.message(finding)}"
        smallest = finding.explanation and finding.explanation.smallest_call
        support = replace(
            support,
            message="\n".join([message, *lines]),
            case=smallest or support.case,
            explanation=explanation_form(finding),
        )
    elif retry and support.status == "pass":
        message = f"every case passed, but only on a second attempt. On the first, {retry.death}"
        support = replace(support, status="unchecked", message=message)
    return Arrival(cell, support, finding, init=init)


def _death(error: OpscopeError, timeout: float) -> str:
    """How a call ended its worker. Empty for any other error, such as the loss of a host."""
    if isinstance(error, RemoteError) and error.type == DeviceFailed.__name__:
        return f"the device was left unusable by {error.message}"
    if not isinstance(error, WorkerCrashed):
        return ""
    if error.signal == TIMEOUT_SIGNAL.name:
        return f"the call ran for more than {timeout:g} s, and was stopped"
    if error.signal:
        return f"the worker died of {error.signal}"
    return "" if error.exit_code is None else f"the worker exited with status {error.exit_code}"


def _crash(cell: Cell, blank: Support, death: str, retry: _Retry) -> Arrival:
    call: OpCall = revived(retry.last["call"])
    support = replace(blank, cases=retry.calls, case=written_out(call))
    if not retry.last["on_device"]:
        return Arrival(cell, replace(support, message=f"{call.phase}: in the host's own kernel, {death}"))
    fault = Fault("crash", death, evidence=Evidence(call, np.zeros(()), np.array(np.inf)))
    finding = finding_of(call, Results(), fault)
    support = replace(support, status="crash", message=f"{call.phase}: {death}")
    return Arrival(cell, support, finding, init=retry.last["init"])


def _lost(cell: Cell, blank: Support, error: OpscopeError) -> Arrival:
    reason = str(error).partition("\n")[0]
    support = replace(blank, message=f"the work was lost: {reason}", fingerprint="")
    return Arrival(cell, support, error=OpscopeError(reason) if isinstance(error, RemoteError) else error)
