"""Explains the findings of an audit that ran in the user's own process.

The trials run on a private worker, since one that crashed or hung here would take the user's program with it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from opscope.client.client import Client
from opscope.client.cluster.local import LocalCluster
from opscope.client.errors import OpscopeError
from opscope.client.jobs.explain import with_note
from opscope.client.request import Request
from opscope.hooks.auditing.results import Finding, Outcome
from opscope.hooks.auditing.suspects import Suspects

_GIVE_INIT = (
    "The trials need a new process. If this one registers a device or kernels, give that file as init."
)


def explain_apart(outcome: Outcome, suspects: Suspects, on_progress: Callable[[], None]) -> None:
    """Replaces the outcome's findings as their explanations grow."""
    findings = outcome.findings
    waiting = {n: suspect for n, finding in enumerate(findings) if (suspect := suspects.pop(finding))}

    def take(position: int, finding: Finding) -> None:
        findings[position] = finding
        on_progress()

    with contextlib.ExitStack() as stack:
        try:
            device = outcome.device if ":" in outcome.device else f"{outcome.device}:0"
            cluster = stack.enter_context(LocalCluster(device, init=outcome.init))
            client = stack.enter_context(Client(cluster.address))
        except (OpscopeError, OSError, ValueError) as error:
            for position in waiting:
                take(position, with_note(findings[position], f"No worker could be started: {error}"))
        else:
            for position, suspect in waiting.items():
                request = Request("explain", None, settings={"suspect": suspect})
                client.explain_finding(findings[position], "", request, partial(take, position))
    for position in waiting:
        if (explanation := findings[position].explanation) and not (explanation.wrong_runs or outcome.init):
            take(position, with_note(findings[position], _GIVE_INIT))
