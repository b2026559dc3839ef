"""A trace as a table: a row for each tensor that a record gave."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from opscope.hooks.ops.record import FORWARD, Record, TensorEntry
from opscope.hooks.printable import printable

Row = Sequence[str]

HEADINGS = ("step", "record", "module", "source", "tensor", "min", "max", "mean", "norm", "remarks")
_NUMERIC = (0, 5, 6, 7, 8)
_SHOWN_AT_EACH_END = 10
_ELLIPSIS = ("", "...", *[""] * 8)


class Tabulated(Protocol):
    """What a table needs of a trace."""

    header: dict[str, Any]
    notes: list[str]

    def __len__(self) -> int: ...

    def __getitem__(self, key: slice, /) -> list[Record]: ...


def title(trace: Tabulated) -> str:
    header = trace.header
    versions = header.get("versions")
    facts = ["1 record" if len(trace) == 1 else f"{len(trace):,} records"]
    facts += [f"on {header['device']}"] if "device" in header else []
    facts += [f"rank {header['rank']}"] if header.get("rank") else []
    facts += ["with values"] if header.get("tensors") else []
    known = versions.items() if isinstance(versions, dict) else ()
    made_with = ", ".join(f"{name} {version}" for name, version in known if name not in ("opscope", "python"))
    return printable(f"Trace of {', '.join(facts)}" + (f" ({made_with})" if made_with else ""))


def rows(record: Record, *, everything: bool = False) -> Iterator[Row]:
    """With `everything`, also the tensors that the record took, and each tensor's role."""
    roles = ("inputs", "outputs") if record.phase == FORWARD else ("grad_outputs", "grad_inputs")
    entries = [
        (f"{role}[{position}] " if everything else "", entry)
        for role in (roles if everything else roles[1:])
        for position, entry in enumerate(getattr(record, role))
        if entry is not None or everything
    ]
    source = f"{os.path.basename(record.file)}:{record.line}" if record.file else ""
    start = (str(record.step), record.name, record.module, source)
    remarks = [record.error and f"raised {record.error}", record.caveat]
    if record.recomputed:
        remarks.append("in backward")
    if record.bypassed:
        remarks.append("bypassed")
    if everything:
        remarks += [
            f"{key}={value!r}" if isinstance(key, str) else repr(value)
            for key, value in record.arguments.items()
        ]
    for label, entry in entries or [("", None)]:
        cells = _cells(entry)
        said = ", ".join(filter(None, [cells[-1], *remarks]))
        yield [printable(cell) for cell in (*start, label + cells[0], *cells[1:-1], said)]
        start, remarks = ("", "", "", ""), []


def widths(table: Iterable[Row], *, keep_all: bool = False) -> list[int]:
    """A column with nothing in it gets no width, and is left out, unless more rows may come."""
    found = [int(keep_all)] * len(HEADINGS)
    for row in table:
        found = list(map(max, found, map(len, row)))
    return [width and max(width, len(heading)) for width, heading in zip(found, HEADINGS, strict=True)]


def line(row: Row, widths: Sequence[int]) -> str:
    cells = (
        cell.rjust(width) if column in _NUMERIC else cell.ljust(width)
        for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        if width
    )
    return "  ".join(cells).rstrip()


def note_lines(trace: Tabulated) -> list[str]:
    return [f"note: {printable(note)}" for note in trace.notes]


def as_text(trace: Tabulated) -> str:
    table = _excerpt(trace)
    sizes = widths(table)
    body = [line(row, sizes) for row in (HEADINGS, *table)] if table else []
    return "\n".join([title(trace), *body, *note_lines(trace)])


def as_html(trace: Tabulated) -> str:
    def tagged(row: Row, tag: str) -> str:
        sides = ("right" if column in _NUMERIC else "left" for column in range(len(row)))
        cells = (f'<{tag} style="text-align:{next(sides)}">{html.escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(tagged(row, "td") for row in _excerpt(trace))
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in note_lines(trace))
    head = f"<thead>{tagged(HEADINGS, 'th')}</thead>"
    return f"<p><b>{html.escape(title(trace))}</b></p><table>{head}<tbody>{body}</tbody></table>{notes}"


def _excerpt(trace: Tabulated) -> list[Row]:
    def rows_of(records: list[Record]) -> list[Row]:
        return [row for record in records for row in list(rows(record))[:4]]

    if len(trace) <= 3 * _SHOWN_AT_EACH_END:
        return rows_of(trace[:])
    return [*rows_of(trace[:_SHOWN_AT_EACH_END]), _ELLIPSIS, *rows_of(trace[-_SHOWN_AT_EACH_END:])]


def _cells(entry: TensorEntry | None) -> list[str]:
    """The tensor, its four figures, and its counts of NaN and Inf."""
    if entry is None:
        return ["-", "", "", "", "", ""]
    tensor, summary = f"{entry.dtype}[{','.join(map(str, entry.shape))}]", entry.summary
    if summary is None:
        return [tensor, "", "", "", "", "not read"]
    counts = ((summary.nan_count, "NaN"), (summary.inf_count, "Inf"))
    flaws = ", ".join(f"{count:,} {name}" for count, name in counts if count)
    return [tensor, *(f"{figure:.4g}" for figure in summary[:4]), flaws]
