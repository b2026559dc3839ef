"""Compares two runs: op by op where they do the work alike, and module by module where they do not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from opscope.client.comparison import generation
from opscope.client.comparison.by_op import compare_ops
from opscope.client.comparison.module_names import common_names, lone_modules
from opscope.client.comparison.result import Compared, Comparison
from opscope.client.comparison.run import Run, Source
from opscope.client.comparison.splits.compare import Partings, SplitComparison
from opscope.hooks.auditing.gaps import NEEDS_VALUES
from opscope.hooks.recording.gc_tuning import fewer_collections

Progress = Callable[[int, int], None]


@fewer_collections()
def compare(
    a: Source, b: Source, *, mapping: Mapping[str, str] | None = None, on_progress: Progress | None = None
) -> Comparison:
    """Finds where two runs begin to differ by more than rounding explains.

    print(compare("float32.opscope", "bfloat16.opscope", mapping={"encoder.ln": "encoder.norm"}))

    Each is a trace or its file, a list of traces by rank, or the name that a capture of ranks was given.
    `mapping` gives B's path for a module of A that was renamed, and covers the modules inside it.
    `on_progress(done, total)` is called as records are compared. Raises ValueError if none can be.
    """
    first, second = runs = Run("A", a), Run("B", b)
    first.names, second.names = common_names(first.modules, second.modules, mapping or {})
    partings = _partings(first, second), _partings(second, first)
    compared = Compared((first.name, second.name), first.module_types())
    try:
        _compare(first, second, partings, compared, on_progress or (lambda done, total: None))
    except KeyboardInterrupt as interrupt:
        compared.stopped = "interrupted"
        interrupt.report = Comparison(compared)  # type: ignore[attr-defined]
        raise
    _refuse_if_empty(first, second, compared)
    for parting in [*filter(None, partings[0])][:1]:
        _tell_of(parting, compared)
    compared.notes += lone_modules(first.names, second.names)
    for run in runs:
        compared.notes += run.notes
        for trace in run.traces:
            compared.notes += [f"{run.label}: {note}" for note in trace.notes]
            if isinstance(regions := trace.header.get("unseen"), dict):
                compared.unseen |= {f"{run.label}: {what}": str(advice) for what, advice in regions.items()}
    if any(each.difference.estimated for each in compared.records):
        compared.notes.append(
            "Errors are estimated from summaries. Capture both runs with tensors for exact ones."
        )
    compared.stopped = "; ".join(_early_ends(runs, compared)) or None
    return Comparison(compared)


def _compare(a: Run, b: Run, partings: Partings, compared: Compared, on_progress: Progress) -> None:
    if _work_differs(a, b):
        SplitComparison(a, b, partings, compared).run(on_progress)
        return
    for rank in range(len(a.traces)):
        first, second = a.side(rank, partings[0][rank]), b.side(rank, partings[1][rank])
        with compared.of_rank(rank if len(a.traces) > 1 else None) as own:
            compare_ops(first, second, own, on_progress)
    # A layer that works in chunks has ops of other shapes and the same result. And gradients that are reduced
    # wrongly show in a collective or the optimizer, where their modules say more.
    is_outside = len(a.traces) > 1 and any(not finding.module for finding in compared.findings[:1])
    if (compared.is_portioned or is_outside) and a.has_values and b.has_values:
        by_module = Compared(compared.names, compared.module_types)
        SplitComparison(a, b, partings, by_module).run(on_progress)
        if by_module.findings or (by_module.has_every_row and compared.is_portioned):
            vars(compared).update(vars(by_module))


def _work_differs(a: Run, b: Run) -> bool:
    if len(a.traces) != len(b.traces) or a.batches_differ(b):
        return True
    is_sharded_otherwise = len(a.traces) > 1 and (a.collectives, a.modules) != (b.collectives, b.modules)
    return is_sharded_otherwise or (a.quantisation.step != b.quantisation.step and bool(a.modules))


def _partings(own: Run, other: Run) -> list[generation.Parting | None]:
    """For each rank, against the same rank of the other run, or else its first."""
    others = other.choices if len(other.choices) == len(own.choices) else other.choices[:1] * len(own.choices)
    return [*map(generation.first_parting, own.choices, others)]


def _tell_of(parting: generation.Parting, compared: Compared) -> None:
    sentence = generation.sentence(parting, has_findings=bool(compared.findings))
    compared.remarks.append(("Tokens", sentence))
    compared.parting = parting
    compared.unseen[f"what follows choice {parting.number}, since the runs then read different texts"] = (
        "Feed both the same tokens to compare the rest"
    )


def _refuse_if_empty(a: Run, b: Run, compared: Compared) -> None:
    if any(each.difference.status != "unchecked" for each in compared.records):
        return
    if any(each.remark == NEEDS_VALUES for each in compared.records):
        raise ValueError(
            "A and B split the work differently, and summaries cannot be put together again. "
            "Capture both runs with --tensors."
        )
    raise ValueError(
        f"no record of A ({a.outline()}) can be compared with one of B ({b.outline()}). "
        "Capture the same steps with the same filters, and give a mapping for renamed modules."
    )


def _early_ends(runs: tuple[Run, Run], compared: Compared) -> Iterator[str]:
    for run in runs:
        for label, trace in run.labelled():
            last = trace[-1]
            if trace.cut:
                yield f"{label} was cut short after {last.name}"
            elif last.error and not compared.has_paired(run.label, last):
                yield f"{label} ends where {last.name} raised {last.error}"
