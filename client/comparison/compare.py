"""Compares two traces."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping

from opscope.client.comparison.alignment import align, stand_ins
from opscope.client.comparison.divergence import excuse_overwritten, judged_pairs
from opscope.client.comparison.findings import findings
from opscope.client.comparison.result import Comparison
from opscope.client.comparison.side import Side
from opscope.client.report import wording
from opscope.hooks.ops.record import Record
from opscope.hooks.recording.gc_tuning import fewer_collections
from opscope.hooks.trace.trace import Trace


@fewer_collections()
def compare(
    a: Trace | str | os.PathLike[str],
    b: Trace | str | os.PathLike[str],
    *,
    mapping: Mapping[str, str] | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Comparison:
    """Finds where two traces, or trace files, begin to differ by more than rounding explains.

    print(compare("float32.opscope", "bfloat16.opscope", mapping={"encoder.ln": "encoder.norm"}))

    `mapping` gives B's path for a module of A that was renamed, and covers the modules inside it.
    `on_progress(done, total)` is called for each pair of records. Raises ValueError if none can be compared.
    """
    traces = [each if isinstance(each, Trace) else Trace.load(each) for each in (a, b)]
    name_a, name_b = ("a trace in memory" if isinstance(each, Trace) else os.fspath(each) for each in (a, b))
    for label, name, trace in zip("AB", (name_a, name_b), traces, strict=True):
        if not trace:
            cause = (
                "It was cut short" if trace.cut else "Check the filters, and that the target ran the model"
            )
            raise ValueError(f"{label} ({name}) is empty: it has no records to compare. {cause}.")
    first, second = Side("A", traces[0], mapping or {}), Side("B", traces[1], {})
    _check_mapping(mapping or {}, first, second)

    partners = align(first, second)
    replaced = stand_ins(first, second, partners)
    # Within one framework, an op that another has replaced is worth listing even if their results agree.
    alike = partners | {
        own: other for own, other in replaced.items() if first.framework(own) != other.framework
    }
    partners |= replaced
    pairs = []
    try:
        for pair in judged_pairs(first, second, partners):
            pairs.append(pair)
            if on_progress:
                on_progress(len(pairs), len(partners))
    except KeyboardInterrupt as interrupt:
        so_far = Comparison(
            (name_a, name_b), findings(first, second, pairs), pairs, [], [], {}, "interrupted", {}
        )
        interrupt.report = so_far  # type: ignore[attr-defined]
        raise
    excuse_overwritten(pairs)
    if all(pair.status == "unchecked" for pair in pairs):
        raise ValueError(
            f"no record of A ({_outline(first)}) can be compared with one of B ({_outline(second)}). "
            "Capture the same steps with the same filters, and give a mapping for renamed modules."
        )

    unmatched = [
        *_unmatched(first, set(alike), [pair.a for pair in pairs]),
        *_unmatched(second, {record.id for record in alike.values()}, [pair.b for pair in pairs]),
    ]
    notes = _notes_on_modules(first, second)
    unseen: dict[str, str] = {}
    for side, trace in zip((first, second), traces, strict=True):
        notes += [f"{side.label}: {note}" for note in trace.notes]
        if isinstance(regions := trace.header.get("unseen"), dict):
            unseen |= {f"{side.label}: {what}": str(advice) for what, advice in regions.items()}
    if any(pair.result and pair.result.distance.estimated for pair in pairs):
        notes.append("Errors are estimated from summaries. Capture both runs with tensors for exact ones.")
    stopped = "; ".join(_early_ends(traces, unmatched)) or None
    return Comparison(
        (name_a, name_b),
        findings(first, second, pairs),
        pairs,
        unmatched,
        notes,
        unseen,
        stopped,
        _module_types(traces[0]),
    )


def _module_types(trace: Trace) -> dict[str, str]:
    types = trace.header.get("module_types")
    return {str(path): str(name) for path, name in types.items()} if isinstance(types, dict) else {}


def _early_ends(traces: list[Trace], unmatched: list[tuple[int, str, Record]]) -> Iterator[str]:
    for label, trace in zip("AB", traces, strict=True):
        last = trace[-1]
        if trace.cut:
            yield f"{label} was cut short after {last.name}"
        elif last.error and any((side, record.id) == (label, last.id) for _, side, record in unmatched):
            yield f"{label} ends where {last.name} raised {last.error}"


def _unmatched(side: Side, matched: set[int], paired: list[Record]) -> Iterator[tuple[int, str, Record]]:
    orders = {record.id: order for order, record in enumerate(paired, 1)}
    order = 0
    for record in side.records:
        order = orders.get(record.id, order)
        if record.id not in matched:
            yield order, side.label, record


def _check_mapping(mapping: Mapping[str, str], a: Side, b: Side) -> None:
    for side, paths in ((a, mapping.keys()), (b, mapping.values())):
        modules = list(dict.fromkeys(record.module for record in side.records if record.module))
        for path in filter(None, paths):
            if not any(f"{module}.".startswith(f"{path}.") for module in modules):
                raise ValueError(
                    f"the mapping names {path!r}, but {side.label} has no such module. "
                    f"It has {wording.listing(modules, most=12) or 'none'}."
                )


def _notes_on_modules(a: Side, b: Side) -> list[str]:
    own, others = (dict.fromkeys(side.module(record) for record in side.records) for side in (a, b))
    lone = [[path for path in one if path and path not in two] for one, two in ((own, others), (others, own))]
    if not all(lone):
        return []
    only_a, only_b = map(wording.listing, lone)
    return [f"Only A has the modules {only_a}, and only B has {only_b}. Map any that were renamed."]


def _outline(side: Side) -> str:
    steps = [str(step) for step in sorted({record.step for record in side.records})]
    records = wording.count(len(side.records), "record")
    return f"{records}, step {wording.listing(steps)}" if steps else records
