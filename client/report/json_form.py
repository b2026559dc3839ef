"""A report as strict JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from opscope.client.report.explanation import explanation_form
from opscope.client.report.wording import source_line
from opscope.hooks.auditing.results import Finding, Location

VERSION = 1
_OF_COMPILED_CODE = ("lines", "stage", "kernels", "remedies")


def pieces(report: Mapping[str, Any]) -> Iterator[str]:
    """One line for each item of a list, so that a file in version control has a readable diff.

    A long list may be given as an iterator, and is then never whole in memory.
    """
    yield f'{{\n  "version": {VERSION}'
    for key, value in report.items():
        yield f",\n  {json.dumps(key)}: "
        if not isinstance(value, list | tuple | Iterator):
            yield json.dumps(strict(value))
            continue
        before = "["
        for item in value:
            yield f"{before}\n    {json.dumps(strict(item))}"
            before = ","
        yield "[]" if before == "[" else "\n  ]"
    yield "\n}\n"


def finding_form(finding: Finding, known: bool) -> dict[str, Any]:
    return {
        **_place(finding),
        "kind": finding.kind,
        "rule": finding.rule or None,
        "message": finding.message,
        "known": known,
        "module_type": finding.module_type,
        "code": source_line(finding),
        "inputs": [{"shape": shape, "dtype": dtype} for shape, dtype in finding.inputs],
        "input_names": [name or None for name in finding.input_names],
        "outputs": [{"shape": shape, "dtype": dtype} for shape, dtype in finding.outputs],
        "worst": finding.worst and asdict(finding.worst),
        "excess": finding.excess,
        "repeats": [_place(repeat) for repeat in finding.repeats],
        **{key: getattr(finding, key) for key in _OF_COMPILED_CODE if finding.lines},
        **({"explanation": explanation_form(finding)} if finding.explanation else {}),
        **({} if finding.rank is None else {"rank": finding.rank}),
        **({"ranks": finding.ranks} if finding.ranks else {}),
    }


def _place(record: Location) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(Location)}


def strict(value: Any) -> Any:
    """JSON has no NaN or Inf, so they become the strings that `float` reads back."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
