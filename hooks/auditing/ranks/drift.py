"""Finds parameters that should be the same on several ranks, and are not.

The framework says so of a parameter that it replicates. Of any other it is inferred in one of two ways:
- The optimizers of those ranks saw the same gradients for the whole model, so they are reduced across them.
- Its module began with the same values on those ranks. Parts of a model may begin alike too, by one seed or
  by a constant. So this says nothing in a pipeline, nor of a model that communicates in its forward pass and
  began alike throughout.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.digests import Digest, Snapshot
from opscope.hooks.auditing.results import Finding, Verdict, source_around
from opscope.hooks.ops.record import FORWARD

_History = dict[int | None, Snapshot]
"""One model's on one rank, by step."""


def drifts(snapshots: Mapping[int, Sequence[Snapshot]], communicated: bool) -> list[Finding]:
    """One finding for each model. Ranks that never `communicated` may be meant to go their own ways."""
    models: dict[str, dict[int, _History]] = defaultdict(lambda: defaultdict(dict))
    for rank, own in snapshots.items():
        for snapshot in own:
            models[snapshot.model][rank][snapshot.step] = snapshot
    findings = []
    for histories in models.values():
        found = [
            finding
            for name, ranks in _replicas(histories, communicated)
            if (finding := _drift(name, {rank: histories[rank] for rank in ranks}))
        ]
        if found:
            first, *others = sorted(found, key=lambda finding: finding.step)
            repeats = tuple(
                Verdict(f.record, f.op, f.phase, f.step, f.module, f.file, f.line) for f in others
            )
            findings.append(replace(first, repeats=repeats))
    return findings


def _replicas(histories: Mapping[int, _History], communicated: bool) -> Iterator[tuple[str, list[int]]]:
    """Each parameter, with each set of ranks that should hold the same values of it."""
    firsts = {rank: next(iter(history.values())) for rank, history in histories.items()}
    began_alike = len({tuple(d.hash for d in first.parameters.values()) for first in firsts.values()}) == 1
    lasts = {rank: next(reversed(history.values())) for rank, history in histories.items()}
    splits = any(last.splits_forward for last in lasts.values())
    is_pipeline = any(last.passes_on for last in lasts.values())
    infers = communicated and not is_pipeline and not (splits and began_alike)
    sharers = Counter(last.gradients for last in lasts.values() if last.gradients and communicated)
    groups: dict[tuple[str, object], list[int]] = defaultdict(list)
    for rank, first in firsts.items():
        modules = defaultdict(list)
        for name, digest in first.parameters.items():
            modules[_module_of(name)].append(digest.hash)
        for name in first.parameters:
            if name in first.replicas:
                groups[name, first.replicas[name]].append(rank)
            elif sharers[lasts[rank].gradients] > 1 and not splits:
                groups[name, lasts[rank].gradients].append(rank)
            elif infers:
                groups[name, tuple(modules[_module_of(name)])].append(rank)
    return ((name, ranks) for (name, _), ranks in groups.items() if len(ranks) > 1)


def _drift(name: str, histories: Mapping[int, _History]) -> Finding | None:
    """None if the replicas agree when last seen, as after an average that is taken every few steps."""
    lowest, *_ = ranks = sorted(histories)
    seen = [
        {rank: histories[rank][step] for rank in ranks}
        for step in histories[lowest]
        if all(step in history and name in history[step].parameters for history in histories.values())
    ]
    agreed = [n for n, each in enumerate(seen) if len({s.parameters[name].hash for s in each.values()}) == 1]
    if not seen or len(seen) - 1 in agreed:
        return None
    digests = {rank: snapshot.parameters[name] for rank, snapshot in seen[-1].items()}
    hashes = [digest.hash for digest in digests.values()]
    usual = next(rank for rank in ranks if digests[rank].hash == max(hashes, key=hashes.count))
    apart = tuple(rank for rank in ranks if digests[rank].hash != digests[usual].hash)
    place = seen[agreed[-1] if agreed else 0][lowest]
    since = "were the same before this step" if agreed else "already differed when the model was first seen"
    return Finding(
        *(name, "parameter", FORWARD, place.step or 0, _module_of(name), place.file, place.line),
        kind="drifted",
        message=(
            f"its replicas on ranks {usual} and {apart[0]} {since}, "
            f"and end {_distance(digests[usual], digests[apart[0]])}"
        ),
        source=source_around(place.file, place.line),
        rank=apart[0],
        ranks=apart,
    )


def _distance(first: Digest, second: Digest) -> str:
    if first.size != second.size:
        return "with different sizes"
    ours, theirs = first.values.astype(np.float64), second.values.astype(np.float64)
    with np.errstate(all="ignore"):
        share = np.linalg.norm(ours - theirs) / max(np.linalg.norm(ours), np.linalg.norm(theirs))
    return f"apart by about {share:.2g} of its norm" if share > 0 else "apart"


def _module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]
