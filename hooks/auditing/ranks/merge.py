"""Makes one outcome of the outcomes of a job's ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from opscope.hooks.auditing.digests import Contribution
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.ranks.collectives import judge_collective
from opscope.hooks.auditing.ranks.drift import drifts
from opscope.hooks.auditing.results import Finding, Location, Outcome, Verdict, source_around
from opscope.hooks.ops.traits import plain_name, traits_of

_Calls = dict[Hashable, dict[int, Contribution]]


def merged(outcomes: Mapping[int, Outcome], ranked: bool = True) -> Outcome:
    """Judges the collectives and the replicas too. Findings name their ranks only if `ranked`."""
    calls: _Calls = defaultdict(dict)
    for outcome in outcomes.values():
        for call, contribution in _numbered(outcome):
            calls[call][contribution.rank] = contribution
    whole = Outcome()
    findings: dict[int, list[Finding]] = {}
    for rank, outcome in sorted(outcomes.items()):
        findings[rank] = [*outcome.findings, *_add_verdicts(whole, outcome, calls, rank if ranked else None)]
        whole.notes += [note for note in outcome.notes if note not in whole.notes]
        whole.bypassed += [op for op in outcome.bypassed if op not in whole.bypassed]
        whole.module_types |= outcome.module_types
        whole.unseen |= outcome.unseen
        whole.device, whole.init = whole.device or outcome.device, whole.init or outcome.init
        whole.last_op = whole.last_op or outcome.last_op
    if not ranked:
        whole.findings = [finding for own in findings.values() for finding in own]
        return whole
    snapshots = {rank: outcome.snapshots for rank, outcome in outcomes.items()}
    whole.findings = _folded(findings) + drifts(snapshots, communicated=bool(calls))
    return whole


def _numbered(outcome: Outcome) -> Iterator[tuple[Hashable, Contribution]]:
    """A group's ranks make its calls in one order. Ranks that saw more or fewer of them cannot be matched."""
    totals = Counter((each.group, each.ranks) for each in outcome.contributions)
    seen: Counter[Hashable] = Counter()
    for contribution in outcome.contributions:
        group = contribution.group, contribution.ranks
        seen[group] += 1
        yield (group, seen[group], totals[group]), contribution


def _add_verdicts(whole: Outcome, outcome: Outcome, calls: _Calls, rank: int | None) -> list[Finding]:
    """Adds one rank's records to `whole`, with its collectives judged. Gives the findings in those."""
    waiting = {own.verdict: (own, calls[call]) for call, own in _numbered(outcome)}
    reasons, findings = iter(outcome.unchecked), dict[Hashable, Finding]()
    repeats: dict[Hashable, list[Verdict]] = defaultdict(list)
    for position, verdict in enumerate(outcome.verdicts):
        unchecked = next(reasons) if verdict.score is None else None
        if unchecked and position in waiting:
            judgement = judge_collective(*waiting[position])
            verdict = replace(verdict, score=judgement.score)
            unchecked = replace(unchecked, detail=judgement.detail) if judgement.score is None else None
            if (fault := judgement.fault) and (verdict.op, fault.kind) in findings:
                repeats[verdict.op, fault.kind].append(verdict)
            elif fault:
                findings[verdict.op, fault.kind] = _finding(verdict, fault, waiting[position][0])
        whole.verdicts.append(verdict if rank is None else replace(verdict, rank=rank))
        if unchecked:
            whole.unchecked.append(unchecked)
    return [
        replace(finding, repeats=tuple(repeats[key]))
        for key, finding in findings.items()
        if finding.kind == "wrong" or not _scales_gradients(outcome)
    ]


def _scales_gradients(outcome: Outcome) -> bool:
    """A gradient scaler is there to skip the steps whose sums overflow."""
    return any(traits_of(plain_name(op)).unscales for op in {verdict.op for verdict in outcome.verdicts})


def _finding(verdict: Verdict, fault: Fault, contribution: Contribution) -> Finding:
    return Finding(
        **_location(verdict),
        kind=fault.kind,
        message=fault.message,
        inputs=contribution.inputs,
        outputs=contribution.outputs,
        worst=fault.worst,
        excess=fault.excess,
        source=source_around(verdict.file, verdict.line),
    )


def _location(record: Location) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(Location)}


def _folded(findings: Mapping[int, list[Finding]]) -> list[Finding]:
    """A fault that several ranks have is one finding, as the rank that met it first saw it."""
    alike: dict[Hashable, list[tuple[int, int, Finding]]] = defaultdict(list)
    for rank, own in findings.items():
        seen: Counter[Hashable] = Counter()
        for position, finding in enumerate(own):
            where = () if finding.kind == "wrong" else (finding.file, finding.line)
            fault = finding.kind, plain_name(finding.op), where
            seen[fault] += 1  # Findings that one rank keeps apart stay apart.
            alike[fault, seen[fault]].append((position, rank, finding))
    folded = []
    for group in alike.values():
        position, rank, first = min(group, key=lambda each: (each[2].step, each[1]))
        also_in = tuple(
            Verdict(**_location(record), rank=other)
            for _, other, theirs in group
            if other != rank
            for record in (theirs, *theirs.repeats)
        )
        finding = replace(first, rank=rank, ranks=tuple(rank for _, rank, _ in group), also_in=also_in)
        folded.append((position, finding.step, rank, finding))
    return [finding for *_, finding in sorted(folded, key=lambda each: each[:3])]
