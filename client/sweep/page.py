"""A sweep's page: a card for each failure, and the support matrix."""

from __future__ import annotations

import re
from collections.abc import Mapping

from opscope.client.report.frame import Card, Heading, framed
from opscope.client.report.view import Tone
from opscope.client.report.wording import listing
from opscope.client.sweep.matrix import Matrix
from opscope.client.sweep.support import Support

_UNFOLDED = 8
_FACT = re.compile(r"([a-z]+(?: [a-z]+)?) +(?<=^.{9})(\S.*)")
"""A line of a failure's details whose label is padded to eight characters."""
_MEANINGS = {
    "pass": "every case that was checked is right",
    "crash": "a case killed its worker, hung, or left the device unusable",
    "unsupported": "the device refuses the op in this dtype",
    "unchecked": "no case could be judged",
}


def page(matrix: Matrix, versions: Mapping[str, str]) -> str:
    heading = Heading(
        title=f"Sweep of {listing(matrix.devices) or 'no device'}",
        headline=matrix.headline,
        tone=_tone(matrix),
        aside=", ".join(f"{name} {version}" for name, version in versions.items()),
        terms=[(status, meaning) for status, meaning in _MEANINGS.items() if matrix.counts[status]],
    )
    failures = sorted(matrix.failures, key=lambda result: not result.is_new_failure)
    cards = [_card(result, unfolded=index < _UNFOLDED) for index, result in enumerate(failures)]
    return framed("sweep.html", heading, cards, ["styles/sweep.css"], matrix=matrix)


def _tone(matrix: Matrix) -> Tone:
    if any(result.is_new_failure for result in matrix.failures):
        return "bad"
    return "good" if matrix.complete and matrix.counts["pass"] == len(matrix.results) else "partial"


def _card(result: Support, *, unfolded: bool) -> Card:
    message, facts = result.details[:1], []
    for line in result.details[1:]:
        if fact := _FACT.fullmatch(line):
            facts.append((fact[1], fact[2]))
        else:
            message.append(line)
    return Card(
        id=f"{result.op}-{result.dtype}",
        kind=result.status,
        label=result.status + (" · passed before" if result.regressed else ""),
        title=f"{result.op} {result.dtype}",
        message="\n".join(message),
        facts=facts,
        links=[("Show in the matrix", f"op-{result.op}")],
        known=result.known,
        unfolded=unfolded and not result.known,
    )
