"""Reads a case table. A fault of the whole file raises ValueError; a row's own fault stays with the row."""

from __future__ import annotations

import difflib
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opscope.client.cases import columns
from opscope.client.cases.literals import excerpt
from opscope.client.cases.sheet import Line, column_name, read_sheet
from opscope.worker.cases.case import CUBE_MATH, BadCase, Case

_SHORTHANDS = dict.fromkeys(["attrs", "kwargs"], "attributes") | {
    "rtol": columns.TOLERANCES,
    "atol": columns.ATOLS,
}


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    table: str
    number: int
    name: str
    """Unique in its table."""
    function: str
    carried: dict[str, str]
    """The cells of the columns that mean nothing here, by heading."""
    case: Case | None = None
    """None if the row is `skipped` or has a `problem`."""
    problem: str = ""
    skipped: str = ""
    """Why it is not to run."""


def read_table(path: Path, sheet: str | None, warn: Callable[[str], None]) -> list[Row]:
    try:
        header, lines = read_sheet(path, sheet, warn)
        _check_header(header, warn)
        if not lines:
            raise ValueError("it has a header and no cases")
        rows = [*map(_Reader(str(path), header).row, lines)]
        _warn_of_differences(rows, warn)
        return rows
    except MemoryError:
        raise ValueError(f"{path}: it is too large for the memory. Split it") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _warn_of_differences(rows: list[Row], warn: Callable[[str], None]) -> None:
    """Where a row does not mean what it does in ops-test-kit."""
    cases = [(row.number, row.case) for row in rows if row.case]
    if stated := [number for number, case in cases if any(case.tolerances) or any(case.atols)]:
        warn(
            f"the tolerance columns replace the judge in {_rows(stated)}, as with ops-test-kit's "
            "`--compare close`. Its default comparison ignores them: empty them for the judge's verdict"
        )
    if chosen := [number for number, case in cases if CUBE_MATH in case.attributes]:
        warn(
            f"{CUBE_MATH} is not applied in {_rows(chosen)}: a case runs, and is judged, at the device's "
            "precision. An --init file can set that"
        )


def _rows(numbers: list[int]) -> str:
    return f"row {numbers[0]} and {len(numbers) - 1:,} more" if numbers[1:] else f"row {numbers[0]}"


def _check_header(header: list[str], warn: Callable[[str], None]) -> None:
    names = [column_name(heading) for heading in header]
    for heading, name in zip(header, names, strict=True):
        if name in columns.KNOWN:
            if names.count(name) > 1:
                raise ValueError(f"the column {name} appears twice. Remove one")
        elif meant := _near_miss(name):
            warn(f"the column {excerpt(heading)} is only carried to the results. Did you mean {meant}?")
    if missing := [column for column in columns.REQUIRED if column not in names]:
        raise ValueError(f"the header lacks the column {' and '.join(missing)}")


def _near_miss(name: str) -> str | None:
    """The known column that `name` is a misspelling or a shorthand of."""
    close = difflib.get_close_matches(name, columns.KNOWN, cutoff=0.8)
    close += [column for column in columns.KNOWN if len(name) > 3 and name in column]
    return close[0] if close else _SHORTHANDS.get(name)


class _Reader:
    def __init__(self, table: str, header: list[str]) -> None:
        self._table, self._header = table, header
        self._names = [column_name(heading) for heading in header]
        self._unnamed: Counter[str] = Counter()
        self._first_rows: dict[str, int] = {}

    def row(self, line: Line) -> Row:
        cells: dict[str, str] = {}
        carried: dict[str, str] = {}
        padded = itertools.chain(line.cells, itertools.repeat(""))
        for heading, column, cell in zip(self._header, self._names, padded, strict=False):
            if column in columns.KNOWN:
                cells[column] = cell
            if heading and (column not in cells or column in columns.ALSO_CARRIED):
                carried[heading] = " ".join(filter(None, [carried.get(heading), cell]))
        function = cells[columns.FUNCTION]
        name = cells.get(columns.NAME) or self._made_up_name(function)
        first_row = self._first_rows.setdefault(name, line.number)
        unique = name if first_row == line.number else f"{name} (row {line.number})"
        case, problem, skipped = None, "", ""
        try:
            if not (skipped := columns.why_skipped(cells)):
                if name != unique:
                    raise BadCase(columns.NAME, f"row {first_row} has the same name. Rename one")
                case = columns.case_of(name, cells)
                self._check_width(line)
        except BadCase as error:
            case, problem = None, str(error)
        return Row(self._table, line.number, unique, function, carried, case, problem, skipped)

    def _made_up_name(self, function: str) -> str:
        """Counted per function, so that adding other rows changes neither the name nor the seed."""
        self._unnamed[function] += 1
        return f"{function or 'case'}-{self._unnamed[function]}"

    def _check_width(self, line: Line) -> None:
        if extra := [cell for cell in line.cells[len(self._header) :] if cell]:
            problem = (
                f"{excerpt(extra[0])} lies past this last column. Put a cell with commas in double quotes"
            )
            raise BadCase(self._header[-1], problem)
