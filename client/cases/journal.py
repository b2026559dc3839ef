"""The results of a run so far, and the files that hold them."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from opscope.broker.transport.address import home
from opscope.client.cases.formats import Format, Json
from opscope.client.cases.result_file import ResultFile
from opscope.hooks.files import has_content


class Finished(Protocol):
    @property
    def device(self) -> str | None: ...
    @property
    def outcome(self) -> str: ...


K = TypeVar("K", bound=Hashable)
R = TypeVar("R", bound=Finished)


class Journal(Generic[K, R]):
    """A run can be resumed from the user's JSON file, or without one from a file in opscope's home.

    An earlier run's files stay as they are until a case of this one has reached a device.
    """

    def __init__(
        self,
        rows: Sequence[K],
        outputs: Sequence[tuple[Path, Format[R]]],
        json: Json[R],
        names: Sequence[str],
    ) -> None:
        """Runs with other `names`, such as another table or device, never resume from each other."""
        self._rows, self._format = rows, json
        self._results: dict[K, R] = {}
        self.counts: Counter[str] = Counter()
        self._files = [ResultFile(path, format) for path, format in outputs]
        self._private: ResultFile[R] | None = None
        given = next((path for path, format in outputs if format is json), None)
        self._json = given or _private_path(names)
        if given is None:
            self._private = ResultFile(self._json, json)
            self._files.append(self._private)
        self._held_back = list(self._files)

    def __contains__(self, row: K) -> bool:
        return row in self._results

    @property
    def results(self) -> list[R]:
        """In the order of the table."""
        return [self._results[row] for row in self._rows if row in self._results]

    @property
    def resumable(self) -> bool:
        return has_content(self._json)

    def earlier(self) -> list[R]:
        """The results of the run before this one."""
        try:
            return self._format.read(self._json) if self.resumable else []
        except ValueError as error:
            raise ValueError(f"cannot resume from {error}. Leave out --resume to start again") from None

    def begin(self) -> None:
        """Starts the files that hold nothing yet."""
        if self._private:
            with contextlib.suppress(OSError):  # Only `--resume` would miss it.
                home().mkdir(mode=0o700, parents=True, exist_ok=True)
        self._start([file for file in self._files if not has_content(file.path)])

    def add(self, row: K, result: R, *, ran_now: bool = True) -> None:
        if ran_now and result.device:
            self._start(self._held_back)
        self._results[row] = result
        self.counts[result.outcome] += 1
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

    def _start(self, files: list[ResultFile[R]]) -> None:
        for file in files:
            file.begin(self.results)
        self._held_back = [file for file in self._held_back if file not in files]


def _private_path(names: Sequence[str]) -> Path:
    key = hashlib.sha256(b"\0".join(map(os.fsencode, names))).hexdigest()[:16]
    return home() / f"results-{key}.json"
