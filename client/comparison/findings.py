"""Turns the pairs at which a difference begins into findings.

If an input was already too far apart for whatever made it, the blame moves there: to an op that only one side
has, or to a tensor that no op made, such as a weight.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from opscope.client.comparison.distance import Distance
from opscope.client.comparison.divergence import Pair
from opscope.client.comparison.operands import Operand
from opscope.client.comparison.roles import common_name, read_by, results_of, traits
from opscope.client.comparison.side import Side
from opscope.client.report.wording import listing, percent, place
from opscope.hooks.auditing.results import Finding, Location, Role, Verdict, Worst, source_around
from opscope.hooks.ops.input_names import with_names
from opscope.hooks.ops.op import COMPILED
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry

_SUBJECTS = {"output": "Output", "changed": "What it writes to input", "grad_input": "The gradient of input"}
_AUDIT = "It is compiled code: if that draws no random numbers, audit it to find the line."


class _Cause(NamedTuple):
    record: Record
    message: str
    fault: Hashable
    """The same for the causes that are repeats of one another."""


class Findings:
    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = a, b
        self._faults: dict[Hashable, dict[tuple[str, int], Finding]] = {}

    def add(self, pair: Pair) -> None:
        cause = _cause(self._a, self._b, pair)
        places = self._faults.setdefault(cause.fault, {})
        if (key := (cause.record.name, cause.record.step)) not in places:
            places[key] = _finding(self._a, pair, cause)

    def withdraw(self, pair: Pair) -> None:
        cause = _cause(self._a, self._b, pair)
        self._faults[cause.fault].pop((cause.record.name, cause.record.step), None)

    def folded(self) -> list[Finding]:
        """In execution order, with the repeats of each folded into it."""
        faults = ([*places.values()] for places in self._faults.values() if places)
        return [replace(first, repeats=tuple(map(_as_verdict, rest))) for first, *rest in faults]


def _as_verdict(finding: Finding) -> Verdict:
    place = (getattr(finding, each.name) for each in fields(Location))
    return Verdict(*place, module_type=finding.module_type)


def finding_at(record: Record, message: str) -> Finding:
    return Finding.at(
        record,
        kind="diverged",
        message=message,
        module_type=record.module_type,
        inputs=_described(record.inputs),
        input_names=record.input_names,
        outputs=_described(results_of(record)),
        # A trace from a stranger must not pull just any file of this host into a report.
        source=source_around(record.file, record.line) if record.file.endswith(".py") else (),
    )


def _cause(a: Side, b: Side, pair: Pair) -> _Cause:
    record, partner = pair.a, pair.b
    own = (record.op, record.phase, record.module_type if record.module else record.line)
    if pair.result is None:
        label, error = ("A", record.error) if record.error else ("B", partner.error)
        return _Cause(record, f"It raised in {label} only: {error}", own)
    subject = _SUBJECTS[_role(record, pair.result)]
    effect = f"{subject} {pair.result.position} {_difference(pair.result.distance)}"
    strays = pair.handed.strays
    if common_name(record).replace("_", "") != common_name(partner).replace("_", ""):
        # Two different ops need not take the same tensors, but their weights should be the same.
        strays = tuple(stray for stray in strays if not stray.inherited.detour)
        if not strays:
            return _Cause(record, f"B makes this result with {partner.name} instead. {effect}.", own)

    for (position, entry, other, apart), inherited in strays:
        taken = f"{'input' if record.phase == FORWARD else 'incoming gradient'} {position}"
        if inherited.detour:
            side, extra = inherited.detour[0], inherited.detour[0][inherited.detour[1]]
            taken = with_names(taken, record.input_names)
            message = (
                f"Only {side.label} runs this op. After it, {taken} of {record.name} {_difference(apart)}."
            )
            return _Cause(extra, message, (side.label, extra.op, extra.phase, extra.file, extra.line))
        if region := next((each for each in a.producers(entry) if each.kind == COMPILED), None):
            message = f"What it hands to {record.name} {_difference(apart)}. {_AUDIT}"
            return _Cause(region, message, (region.op, region.phase, region.module_type, region.line))
        message = f"Its {taken}, {entry.dtype}{list(entry.shape)}, already {_difference(apart)}. "
        if a.has_gaps or b.has_gaps:
            return _Cause(record, f"{message}Capture without filters to see what made it.", "inputs")
        if entry.producer and other.producer and any(map(_is_computed, a.producers(entry))):
            return _Cause(record, message + _provenance(entry, other), own)
        message += "Check that both runs have the same weights and data."
        return _Cause(record, message, "inputs")

    message = f"{effect}{_of_inputs(pair)}."
    if pair.result.a is pair.result.b and record.phase != FORWARD:
        message += _why_missing(a.call_of(record), b.call_of(partner), pair.result.position)
    elif traits(record).random:
        message += " The op draws random numbers: seed both runs alike, or turn it off."
    elif record.kind == COMPILED:
        message += f" {_AUDIT}"
    elif record.kind == "module":
        message += " Its weights and its ops were not recorded: capture at the level of ops to see them."
    elif record.arguments != partner.arguments and (record.arguments or partner.arguments):
        message += f" Its other arguments are ({_arguments(record)}) in A and ({_arguments(partner)}) in B."
    return _Cause(record, message, own)


def _of_inputs(pair: Pair) -> str:
    """Claims only what was measured."""
    own, others = ([entry for entry in read_by(record) if entry] for record in (pair.a, pair.b))
    shapes = [sorted(list(entry.shape) for entry in entries) for entries in (own, others)]
    if shapes[0] != shapes[1]:
        first, second = (
            listing([str(list(entry.shape)) for entry in each]) or "none" for each in (own, others)
        )
        return f". It takes tensors of the shapes {first} in A, and {second} in B"
    if not own or not all(entry.summary for entry in (*own, *others)):
        return ""
    handed = pair.handed.inherited.error
    return f", though the inputs {f'differ by {percent(handed)} at most' if handed else 'are the same'}"


def _role(record: Record, result: Operand) -> Role:
    if record.phase != FORWARD:
        return "grad_input"
    return "output" if result.a in record.outputs else "changed"


def _provenance(a: TensorEntry, b: TensorEntry) -> str:
    counts = len(a.producer_ids), len(b.producer_ids)
    if counts[0] != counts[1] and a.producer == b.producer:
        return f"It is the sum of {counts[0]} gradients in A, and of {counts[1]} in B."
    if a.producer != b.producer:
        return f"It comes from {a.producer} in A and {b.producer} in B."
    culprits = "a hook or a write through NumPy" if counts[0] == 1 else "a hook or the adding up of gradients"
    return f"It comes from {a.producer}, and has since been changed by no op: perhaps by {culprits}."


def _why_missing(call_a: Record, call_b: Record, position: int) -> str:
    for label, call in (("A", call_a), ("B", call_b)):
        for entry in call.inputs[position : position + 1]:
            if not entry.requires_grad:
                source = f", from {entry.producer}," if entry.producer else ""
                return f" In {label} that input{source} requires no gradient."
    return ""


def _is_computed(record: Record) -> bool:
    return any(read_by(record)) and not traits(record).casts


def _finding(a: Side, pair: Pair, cause: _Cause) -> Finding:
    record, message, worst = cause.record, cause.message, None
    if record is pair.a and (record.file, record.line) != (pair.b.file, pair.b.line):
        message += f" In B it is at {place(Verdict.at(pair.b))}."
    if record is pair.a and pair.result and pair.result.distance.worst:
        index, in_a, in_b = pair.result.distance.worst
        role = _role(record, pair.result)
        worst = Worst(role, pair.result.position, index, got=in_b, expected=in_a, allowance=0.0)
    inputs = _described((a.call_of(record) if record is pair.a else record).inputs)
    noticed_at = () if record is pair.a else (Verdict.at(pair.a),)
    return replace(finding_at(record, message), inputs=inputs, worst=worst, also_in=noticed_at)


def _difference(apart: Distance) -> str:
    if apart.mismatch:
        return apart.mismatch
    text = f"differs by {percent(apart.error, estimated=apart.estimated)}"
    if apart.shift > apart.error / 2 and apart.cosine is not None and 1 - apart.cosine < apart.error**2 / 50:
        return f"{text} (in B it is {apart.scale:.7g} times as large)"
    if apart.shift < 1e-6 and apart.error > 0.01:
        return f"{text} but has the same norm, as if its elements were reordered"
    return text


def _arguments(record: Record) -> str:
    given = record.arguments.items()
    return ", ".join(f"{key}={value!r}" if isinstance(key, str) else repr(value) for key, value in given)[
        :200
    ]


def _described(entries: Sequence[TensorEntry | None]) -> tuple[tuple[tuple[int, ...], str], ...]:
    return tuple((entry.shape, entry.dtype) for entry in entries if entry)
