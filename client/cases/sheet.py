"""Reads a CSV or xlsx file as a header and rows of text."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_KEY_COLUMN = "api_name"
_SEPARATORS = ",;\t|"
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
MAX_BYTES = 256 << 20
_MOST_ROWS = 1 << 20
_MOST_CELLS = 1 << 22
"""Of a sheet's used range, each of which takes memory even if it is empty."""


class Line(NamedTuple):
    number: int
    """As an editor or a spreadsheet shows it."""
    cells: list[str]


def read_sheet(path: Path, sheet: str | None, warn: Callable[[str], None]) -> tuple[list[str], list[Line]]:
    """The header and the rows under it, without titles, blank rows, comments and repeats of the header."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    _check_size(len(data))
    if data.startswith(_OLD_EXCEL):
        raise ValueError("it is an old .xls or an encrypted workbook. Save it as .xlsx or CSV")
    if sheet is not None and not data.startswith(_ZIP):
        raise ValueError("--sheet is for an .xlsx workbook, and this file is not one")
    lines = _workbook_lines(data, sheet, warn) if data.startswith(_ZIP) else _text_lines(data)
    header: list[str] = []
    rows = []
    for number, raw in lines:
        cells = [cell.strip() for cell in raw]
        if not header:
            header = cells if _is_header(cells) else []
        elif any(cells) and not _is_comment(cells):
            if not _is_header(cells):
                rows.append(Line(number, cells))
            elif _names(cells) != _names(header):
                raise ValueError(f"row {number} is a second header, with other columns. Give it its own file")
    if not header:
        raise ValueError(
            f"no row has a column named {_KEY_COLUMN}. A table starts with a header such as "
            "testcase_name,api_name,tensor_view_shapes,tensor_dtypes"
        )
    return header, rows


def column_name(heading: str) -> str:
    """`API Name` is `api_name`."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", heading).casefold()).strip("_")


def _names(cells: list[str]) -> str:
    return ",".join(map(column_name, cells)).rstrip(",")


def _is_header(cells: Iterable[str]) -> bool:
    return any("api" in cell.casefold() and column_name(cell) == _KEY_COLUMN for cell in cells)


def _is_comment(cells: list[str]) -> bool:
    """`#12` may be a case's name, where `# 12` is not."""
    return cells[0].startswith("# ") or (cells[0].startswith(("#", "```")) and not any(cells[1:]))


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a table. Split it")


def _text_lines(data: bytes) -> Iterator[Line]:
    if max(data.count(b"\n"), data.count(b"\r")) > _MOST_ROWS:
        raise ValueError(f"it has more than {_MOST_ROWS:,} lines, the limit for a table. Split it")
    try:
        lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).readlines()
    except UnicodeDecodeError as error:
        row = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f'row {row} is not UTF-8 text. Save the file as "CSV UTF-8" or as .xlsx') from None
    # The header decides the separator, because the cells under it are full of commas.
    for start, line in enumerate(lines):
        for separator in _SEPARATORS:
            if _is_header(line.split(separator)):
                yield from _csv_lines(lines, start, separator)
                return


def _csv_lines(lines: list[str], start: int, separator: str) -> Iterator[Line]:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    first = start
    try:
        for cells in reader:
            end = start + reader.line_num
            if end - first > 1:  # A quote that is never closed would swallow the rows under it.
                next(csv.reader(lines[first:end], delimiter=separator, skipinitialspace=True, strict=True))
            yield Line(first + 1, cells)
            first = end
    except csv.Error as error:
        raise ValueError(f"row {first + 1} has an unclosed quote or an overlong cell ({error})") from None


def _workbook_lines(data: bytes, wanted: str | None, warn: Callable[[str], None]) -> list[Line]:
    values, formulas = _open_workbook(data, data_only=True), _open_workbook(data, data_only=False)
    if wanted is not None and wanted not in values.sheetnames:
        raise ValueError(f"it has no sheet {wanted!r}, only {', '.join(map(repr, values.sheetnames))}")
    sheets = [
        sheet
        for sheet in values.worksheets
        if (sheet.title == wanted if wanted is not None else sheet.sheet_state == "visible")
        and _has_header(sheet)
    ]
    if not sheets:
        return []
    sheet, *others = sheets
    if others:
        titles = ", ".join(repr(other.title) for other in others)
        warn(f"only the sheet {sheet.title!r} is read. For {titles}, give --sheet")
    lines = [Line(number, list(map(_text, row))) for number, row in enumerate(sheet.values, 1)]
    for row in formulas[sheet.title].iter_rows():
        for cell in row:
            saved = sheet.cell(cell.row, cell.column)
            if cell.data_type == "f" and saved.value is None and saved.data_type == "n":
                lines[cell.row - 1].cells[cell.column - 1] = str(cell.value)  # It was never calculated.
    for merged in sheet.merged_cells.ranges:
        column = merged.min_col - 1
        top, *below = lines[merged.min_row - 1 : merged.max_row]
        for line in below:
            line.cells[column] = top.cells[column]
    return lines


def _has_header(sheet: Any) -> bool:
    if sheet.max_row * sheet.max_column > _MOST_CELLS:
        raise ValueError(
            f"the sheet {sheet.title!r} spans {sheet.dimensions}, past the limit of {_MOST_CELLS:,} cells. "
            "Delete its unused rows and columns, give --sheet, or save it as CSV"
        )
    return any(_is_header(map(_text, row)) for row in sheet.values)


def _open_workbook(data: bytes, *, data_only: bool) -> Any:
    import openpyxl

    try:
        _check_size(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions, which don't matter here.
            return openpyxl.load_workbook(io.BytesIO(data), data_only=data_only)
    except Exception as error:  # A damaged workbook may raise anything.
        raise ValueError(f"it cannot be read as an .xlsx workbook: {error}") from None


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return "" if value is None else str(value)
