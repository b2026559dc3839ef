"""Explains a failure of a case table or of a sweep, before its result is written."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from opscope.client.client import Client
from opscope.client.jobs.revival import revived
from opscope.client.request import Request
from opscope.hooks.auditing.results import Finding


def explained(
    client: Client, finding: Finding, call: Any, place: Mapping[str, Any], request: Request
) -> Iterator[Finding]:
    """Gives the finding once. If Ctrl-C comes meanwhile, it is raised after that, so the failure is kept.

    `call` is as the worker sent it, for a finding that has no evidence.
    """
    if call:
        request = replace(request, settings={**request.settings, "call": revived(call)})
    latest = deque([finding], maxlen=1)
    try:
        client.explain_finding(finding, f"{place['host']}/{place['device']}", request, latest.append)
    finally:
        yield latest[0]
