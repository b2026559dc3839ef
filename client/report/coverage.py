"""The sentences that say what an audit did not check, and what to do about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from opscope.client.report import wording
from opscope.hooks.auditing.gaps import ADVICE, BYPASSED, NOTHING_TO_JUDGE
from opscope.hooks.auditing.results import Outcome, Unchecked, Verdict
from opscope.hooks.recording.filters import Filters


def gap_remarks(outcome: Outcome) -> list[tuple[str, str]]:
    """A labelled line for each region that was not seen, and for each reason that ops were not judged."""
    remarks = [("Not seen", _sentences(what, advice)) for what, advice in outcome.unseen.items()]
    if outcome.bypassed:
        what = "On the host's reference, so the device's own kernels were neither run nor checked"
        remarks.append(("Bypassed", _sentences(", ".join(outcome.bypassed), what)))
    for reason, records in wording.by_reason(r for r in outcome.unjudged if r.reason != BYPASSED).items():
        detail = next((record.detail for record in records if record.detail), "")
        remarks.append((f"Not checked ({reason})", _sentences(_ops(records), detail, ADVICE.get(reason, ""))))
    if what := sampling_in_short(outcome):
        remarks.append(("Sampled", _sentences(f"--quick {what}", f"It could miss {could_miss(outcome)}")))
    return remarks


def sampling_in_short(outcome: Outcome) -> str:
    """What a quick audit left out. Empty if it left out nothing."""
    parts = []
    if repeats := outcome.passed_over:
        parts.append(f"passed over {wording.count(len(repeats), 'repeat')}: {_ops(repeats)}")
    if in_part := outcome.in_part:
        parts.append(f"judged only some rows of {wording.count(len(in_part), 'record')}: {_ops(in_part)}")
    return "; it ".join(parts)


def could_miss(outcome: Outcome) -> str:
    cases = (
        (outcome.passed_over, "only in some calls of a kind, or only for their values"),
        (outcome.in_part, "only in a few rows of a large op"),
    )
    where = ", or ".join(words for records, words in cases if records)
    return f"a fault or a loss of precision that shows {where}. Every NaN and Inf was followed"


def sampled_form(outcome: Outcome) -> dict[str, Any] | None:
    """For the JSON report."""
    if not sampling_in_short(outcome):
        return None
    return {
        "passed_over": dict(Counter(record.op for record in outcome.passed_over)),
        "in_part": [
            {"record": verdict.record, "step": verdict.step, "share": verdict.share}
            for verdict in outcome.in_part
        ],
        "could_miss": could_miss(outcome),
    }


def quiet_line(outcome: Outcome) -> str:
    """The records that had no right answer, such as random draws. Empty if there were none."""
    groups = wording.by_reason(record for record in outcome.unchecked if record.reason in NOTHING_TO_JUDGE)
    counts = ", ".join(f"{reason} ({len(records):,})" for reason, records in groups.items())
    return f"Nothing to judge: {counts}" if groups else ""


def gaps_in_short(outcome: Outcome) -> str:
    """For the last line. Empty if there are none."""
    lost, bypassed = len(outcome.lost), sum(record.reason == BYPASSED for record in outcome.unchecked)
    counts = (
        (len(outcome.unseen), "region", "not seen"),
        (len(outcome.unjudged) - lost - bypassed, "record", "not judged"),
        (bypassed, "record", "bypassed"),
        (lost, "record", "lost"),
    )
    return ", ".join(f"{wording.count(number, noun)} {fate}" for number, noun, fate in counts if number)


def why_nothing_was_checked(outcome: Outcome, filters: Filters) -> str:
    causes = [_sentences(what, advice) for what, advice in outcome.unseen.items()]
    causes += [
        _sentences(f"{reason}: {len(records):,}", records[0].detail, ADVICE.get(reason, ""))
        for reason, records in wording.by_reason(outcome.unjudged).items()
    ]
    if not causes:
        causes = [
            "no op computed anything" if outcome.verdicts else "no op was recorded",
            "Check the filters" if filters != Filters() else "Audit code that runs the model",
        ]
    return f"nothing was checked: {_sentences(*causes)}."


def _ops(records: Iterable[Unchecked | Verdict]) -> str:
    return wording.tally(record.op for record in records)


def _sentences(*parts: str) -> str:
    return ". ".join(part.rstrip(".") for part in parts if part)
