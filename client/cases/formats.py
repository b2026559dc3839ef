"""Results as JSON, CSV and JUnit XML.

A file is a head, an entry per result and a tail, so that it can grow and yet be whole at every moment.
"""

from __future__ import annotations

import csv
import io
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args
from xml.etree import ElementTree

from opscope.client.cases.result import Result, Status, table_label, tally
from opscope.client.cases.table import Row
from opscope.hooks.files import read_json
from opscope.hooks.printable import printable

JSON_VERSION = 1
R = TypeVar("R")


class Format(ABC, Generic[R]):
    """`final` is every result of a run that has ended, and None before that."""

    separator = ""

    @abstractmethod
    def head(self, final: Sequence[R] | None) -> str: ...

    @abstractmethod
    def entry(self, result: R) -> str: ...

    def tail(self, final: Sequence[R] | None) -> str:
        return ""


class Json(Format[R]):
    """The results of `command` are a list under `key`. `parse` reads one back, or raises."""

    separator = ","

    def __init__(self, command: str, key: str, parse: Callable[[dict[str, Any]], R]) -> None:
        self._command, self._key, self._parse = command, key, parse

    def head(self, final: Sequence[R] | None) -> str:
        return f'{{"version": {JSON_VERSION}, "{self._key}": ['

    def entry(self, result: Any) -> str:
        return "\n  " + json.dumps(asdict(result), allow_nan=False, ensure_ascii=False)

    def tail(self, final: Sequence[R] | None) -> str:
        return f'\n], "complete": {json.dumps(final is not None)}}}\n'

    def read(self, path: Path) -> list[R]:
        try:
            document = read_json(path)
            entries, version = document[self._key], document.get("version", JSON_VERSION)
            if version != JSON_VERSION:
                raise ValueError(f"its version is {version}, and this opscope reads {JSON_VERSION}")
            return [*map(self._parse, entries)]
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise ValueError(
                f"{path}, which does not hold results of `opscope {self._command}` ({error})"
            ) from None


def _parsed(case: dict[str, Any]) -> Result:
    result = Result(**case)
    texts = result.name, result.message, result.table, result.api_name, result.fingerprint
    extras = result.device, result.host, result.repro, result.traceback
    numbers = result.score, result.seconds, result.median, result.iqr
    if not (
        result.status in get_args(Status)
        and all(isinstance(text, str) for text in texts)
        and all(isinstance(text, str | None) for text in extras)
        and all(number is None or math.isfinite(number) for number in numbers)
    ):
        raise ValueError(f"the case {result.name!r} is damaged")
    return result


CASES_JSON = Json("test", "cases", _parsed)


class Csv(Format[Result]):
    def __init__(self, rows: Iterable[Row]) -> None:
        self._own = [
            f.name
            for f in fields(Result)
            if f.name not in ("fingerprint", "traceback", "explanation", "columns")
        ]
        self._carried = list(dict.fromkeys(heading for row in rows for heading in row.carried))

    def head(self, final: Sequence[Result] | None) -> str:
        carried = [f"{heading} (table)" if heading in self._own else heading for heading in self._carried]
        return self._line([*self._own, *carried])

    def entry(self, result: Result) -> str:
        own = [getattr(result, name) for name in self._own]
        return self._line([*own, *map(result.columns.get, self._carried)])

    @staticmethod
    def _line(cells: Iterable[object]) -> str:
        line = io.StringIO()
        texts = ["" if cell is None else str(cell).replace("\0", "") for cell in cells]
        # A spreadsheet would run a cell that starts like this. After an apostrophe, it shows it.
        csv.writer(line).writerow(
            f"'{t}" if t.lstrip().startswith(("=", "+", "-", "@")) else t for t in texts
        )
        return line.getvalue()


class JUnit(Format[Result]):
    """CI merges cases of one class and name, even across files. So a class is a table and a sheet."""

    def __init__(self, sheet: str | None) -> None:
        self._suffix = f"[{sheet}]" if sheet else ""

    def head(self, final: Sequence[Result] | None) -> str:
        totals = ""
        if final is not None:
            counts = tally(final)
            totals = (
                f' tests="{len(final)}" failures="{counts["fail"]}" errors="{counts["error"]}"'
                f' skipped="{counts["skip"] + counts["unchecked"]}"'
                f' time="{sum(result.seconds or 0 for result in final):.3f}"'
            )
        declaration = '<?xml version="1.0" encoding="utf-8"?>'
        return f'{declaration}\n<testsuites{totals}>\n<testsuite name="opscope"{totals}>\n'

    def entry(self, result: Result) -> str:
        names = {
            "classname": printable(table_label(result).removesuffix(".csv") + self._suffix),
            "name": printable(result.name),
        }
        case = ElementTree.Element("testcase", names, time=f"{result.seconds or 0:.3f}")
        facts = {"api_name": result.api_name, "device": result.device, "median": result.median}
        properties = ElementTree.SubElement(case, "properties")
        for name, value in (facts | {"repro": result.repro} | result.columns).items():
            if value:
                ElementTree.SubElement(
                    properties, "property", name=printable(name), value=printable(str(value))
                )
        status = "skip" if result.unchecked else result.status
        if tag := {"fail": "failure", "error": "error", "skip": "skipped"}.get(status):
            outcome = ElementTree.SubElement(case, tag, message=printable(result.message))
            outcome.text = "\n".join(map(printable, (result.traceback or result.message).splitlines()))
        return ElementTree.tostring(case, "unicode") + "\n"

    def tail(self, final: Sequence[Result] | None) -> str:
        # Without it, CI would show half a run as a green one.
        cut = (
            '<testcase classname="opscope" name="run"><error message="the run did not finish"/></testcase>\n'
        )
        end = "</testsuite>\n</testsuites>\n"
        return cut + end if final is None else end
