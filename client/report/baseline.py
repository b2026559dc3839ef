"""The findings of an earlier JSON report, and which of today's are the same faults."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from opscope.client.report.json_form import VERSION, finding_form
from opscope.hooks.auditing.results import Finding
from opscope.hooks.files import read_json


class Accepted:
    """Raises ValueError for a file that is no report."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._by_mark: dict[Hashable, list[int]] = defaultdict(list)
        try:
            report = read_json(path)
            version, findings = report.get("version", VERSION), report["findings"]
            if version == VERSION:
                for number, finding in enumerate(findings):
                    for mark in _marks(finding):
                        self._by_mark[mark].append(number)
        except ValueError as error:
            raise ValueError(f"{error}. Give a report written by --json.") from None
        except (AttributeError, KeyError, TypeError):
            raise ValueError(f"{path} does not list findings as a report written by --json does.") from None
        if version != VERSION:
            raise ValueError(
                f"{path} is a report of version {version!r}. This opscope reads version {VERSION}."
            )
        self.count = len(findings)

    def among(self, findings: Sequence[Finding]) -> frozenset[int]:
        """The positions of the known ones. An accepted finding excuses one finding at most."""
        marks = [list(_marks(finding_form(finding, known=False))) for finding in findings]
        known: dict[int, int] = {}
        # Every finding tries its surest mark before any tries its next one.
        for _, position, mark in sorted(
            (rank, position, mark) for position, own in enumerate(marks) for rank, mark in enumerate(own)
        ):
            free = [number for number in self._by_mark.get(mark, ()) if number not in known]
            if free and position not in known.values():
                known[free[0]] = position
        return frozenset(known.values())


def _marks(finding: Mapping[str, Any]) -> Iterator[Hashable]:
    """What a fault is recognised by, surest first.

    Record numbers move with every edit, folders with the checkout, and lines with any edit above them.
    """
    fault = (finding["kind"], finding["op"], finding["phase"])
    places = [finding, *finding.get("repeats", ())]
    file = PurePath(finding["file"]).name
    if code := finding.get("code"):
        yield (*fault, file, finding["module"], code)
        yield (*fault, file, code)
    for place in places:
        yield (*fault, PurePath(place["file"]).name, place["module"], place["line"])
