"""The results of a run so far, and the files that hold them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opscope.broker.transport.address import home
from opscope.client.cases.formats import Csv, Json, JUnit
from opscope.client.cases.result import Result, fingerprint, tally
from opscope.client.cases.result_file import ResultFile
from opscope.client.cases.table import Row
from opscope.worker.cases.case import Options


class Journal:
    """Any run can be resumed: without a JSON file of the user's, there is one in opscope's home."""

    def __init__(self, rows: Sequence[Row], json: Path | None, csv: Path | None, junit: Path | None) -> None:
        tables = sorted({Path(table).resolve() for table in {row.table for row in rows}})
        key = hashlib.sha256(b"\0".join(map(os.fsencode, tables))).hexdigest()[:16]
        self._private = home() / f"results-{key}.json"
        self._json = json or self._private
        formats = (self._json, Json()), (csv, Csv(rows)), (junit, JUnit())
        self._formats = [(path, format) for path, format in formats if path]
        _refuse_clashes(tables, [path for path, _ in self._formats])
        self._rows = rows
        self._results: dict[Row, Result] = {}
        self._files: list[ResultFile] = []
        self.counts = tally([])

    def __contains__(self, row: Row) -> bool:
        return row in self._results

    @property
    def results(self) -> list[Result]:
        """In the order of the table."""
        return [self._results[row] for row in self._rows if row in self._results]

    def resume(self, options: Options) -> None:
        """Takes the earlier results, except errors: those say nothing of a kernel, and may not recur."""
        earlier = {
            (os.path.realpath(result.table), result.fingerprint): result
            for result in (Json.read(self._json) if self._json.exists() else [])
            if result.status != "error"
        }
        for row in self._rows:
            if row.case and (result := earlier.get((os.path.realpath(row.table), fingerprint(row, options)))):
                self.add(row, replace(result, row=row.number, columns=row.carried))

    def begin(self) -> None:
        """Replaces what the files held."""
        if self._json == self._private:
            home().mkdir(mode=0o700, parents=True, exist_ok=True)
        else:
            self._private.unlink(missing_ok=True)  # It is no longer the last run's.
        self._files = [ResultFile(path, format, self.results) for path, format in self._formats]

    def add(self, row: Row, result: Result) -> None:
        self._results[row] = result
        self.counts += tally([result])
        for file in self._files:
            file.add(result)

    def finish(self) -> None:
        for file in self._files:
            file.finish(self.results)


def _refuse_clashes(tables: Sequence[Path], outputs: Sequence[Path]) -> None:
    taken = set(tables)
    for path in outputs:
        if path.resolve() in taken:
            raise ValueError(f"writing results to {path} would overwrite a table or other results; rename it")
        taken.add(path.resolve())
