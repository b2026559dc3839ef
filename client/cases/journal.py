"""The results of a run so far, and the files that hold them."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opscope.broker.transport.address import home
from opscope.client.cases.formats import Format, Json
from opscope.client.cases.result import Result, fingerprint, tally
from opscope.client.cases.result_file import ResultFile
from opscope.client.cases.table import Row
from opscope.hooks.files import has_content
from opscope.worker.cases.case import Options


class Journal:
    """A run can be resumed from the user's JSON file, or without one from a file in opscope's home.

    An earlier run's files stay as they are until a case of this one has reached a device.
    """

    def __init__(
        self, rows: Sequence[Row], outputs: Sequence[tuple[Path, Format]], device: str | None
    ) -> None:
        self._rows = rows
        self._results: dict[Row, Result] = {}
        self.counts = tally([])
        self._files = [ResultFile(path, format) for path, format in outputs]
        self._private: ResultFile | None = None
        given = next((path for path, format in outputs if isinstance(format, Json)), None)
        self._json = given or _private_path(rows, device)
        if given is None:
            self._private = ResultFile(self._json, Json())
            self._files.append(self._private)
        self._held_back = list(self._files)

    def __contains__(self, row: Row) -> bool:
        return row in self._results

    @property
    def results(self) -> list[Result]:
        """In the order of the table."""
        return [self._results[row] for row in self._rows if row in self._results]

    @property
    def resumable(self) -> bool:
        return has_content(self._json)

    def resume(self, options: Options) -> None:
        """Takes the earlier results, except errors: those say nothing of a kernel, and may not recur."""
        earlier = {
            (os.path.realpath(result.table), result.fingerprint): result
            for result in (Json.read(self._json) if self.resumable else [])
            if result.status != "error"
        }
        for row in self._rows:
            if row.case and (result := earlier.get((os.path.realpath(row.table), fingerprint(row, options)))):
                self.add(row, replace(result, row=row.number, columns=row.carried), ran_now=False)

    def begin(self) -> None:
        """Starts the files that hold nothing yet."""
        if self._private:
            with contextlib.suppress(OSError):  # Only `--resume` would miss it.
                home().mkdir(mode=0o700, parents=True, exist_ok=True)
        self._start([file for file in self._files if not has_content(file.path)])

    def add(self, row: Row, result: Result, *, ran_now: bool = True) -> None:
        if ran_now and result.device:
            self._start(self._held_back)
        self._results[row] = result
        self.counts += tally([result])
        for file in self._files:
            file.add(result)

    def finish(self, *, complete: bool, keep_earlier: bool) -> list[OSError]:
        """Writes the files in the table's order, and gives the errors of those that it could not write.

        With `keep_earlier`, an earlier run's files stay if no case has reached a device.
        """
        errors = []
        for file in self._files:
            if keep_earlier and file in self._held_back:
                continue
            try:
                file.finish(self.results, complete=complete)
            except OSError as error:
                if file is not self._private:
                    errors.append(error)
        return errors

    def _start(self, files: list[ResultFile]) -> None:
        for file in files:
            file.begin(self.results)
        self._held_back = [file for file in self._held_back if file not in files]


def _private_path(rows: Sequence[Row], device: str | None) -> Path:
    """One for each set of tables and `--device`, so that no run resumes from another device's results."""
    names = sorted(map(os.path.realpath, {row.table for row in rows}))
    if device:
        names.append(device)
    key = hashlib.sha256(b"\0".join(map(os.fsencode, names))).hexdigest()[:16]
    return home() / f"results-{key}.json"
