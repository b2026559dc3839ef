"""What `--explain` has learned of a finding, in words and as JSON."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from opscope.hooks.auditing.results import Explanation, Finding
from opscope.hooks.ops.input_names import with_names
from opscope.hooks.ops.op import COMPILED

ADVICE = "--explain reruns a wrong call, to find what mends it and its smallest form"


def explanation_form(finding: Finding | None) -> dict[str, Any] | None:
    if not (finding and finding.explanation):
        return None
    names = [field.name for field in fields(Explanation) if field.name != "smallest"]
    return {name: getattr(finding.explanation, name) for name in names}


def explanation_facts(finding: Finding) -> list[tuple[str, str]]:
    if not (explanation := finding.explanation):
        return []
    rows = [("where", explanation.pattern)] if explanation.pattern else []
    if explanation.runs:
        rows.append(("reruns", _recurrence(explanation)))
    rows += [("gone if", remedy) for remedy in explanation.goes_away_when]
    if tried := len(explanation.stays_when):
        others = "other changes" if explanation.goes_away_when else "changes, and none mended it"
        rows.append(
            ("stays", f"through {tried} {others}" if tried > 1 else f"if {explanation.stays_when[0]}")
        )
    if explanation.smallest_call:
        own = explanation.own_values
        values = f", with the run's own values in {' and '.join(own)}" if own else ", with made-up values"
        rows.append(("smallest", explanation.smallest_call + values))
    rows += [("note", note) for note in explanation.notes]
    return [(label, with_names(text, finding.input_names)) for label, text in rows] or [
        ("note", "It was not rerun.")
    ]


def next_step(finding: Finding) -> list[tuple[str, str]]:
    """Compiled code has a search of its own, and a collective cannot be made by one device."""
    can_be_rerun = not finding.lines and finding.op != COMPILED and (finding.evidence or not finding.ranks)
    return [("next", ADVICE)] if finding.kind == "wrong" and can_be_rerun and not finding.explanation else []


def _recurrence(explanation: Explanation) -> str:
    runs, wrong = explanation.runs, explanation.wrong_runs
    if not wrong:
        return f"right in all {runs}: it needs an earlier op, a kernel that the run registered, or chance"
    if wrong < runs:
        return f"wrong in {wrong} of {runs}: it comes and goes"
    return f"wrong in all {runs}, with {'the same' if explanation.same_bits else 'differing'} bits"
