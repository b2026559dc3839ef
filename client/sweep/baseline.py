"""An earlier sweep, as `--accept` names it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from opscope.client.sweep.support import FAILURES, SWEEP_JSON, Support


class Baseline:
    """Raises ValueError for a file that is no sweep's. Without a file, nothing is known."""

    def __init__(self, path: Path | None) -> None:
        try:
            rows = SWEEP_JSON.read(path) if path else []
        except ValueError as error:
            raise ValueError(f"cannot accept {error}. Give a file that its --json wrote") from None
        self._earlier = {(row.op, row.dtype): row.status for row in rows}

    def marked(self, support: Support) -> Support:
        before = self._earlier.get((support.op, support.dtype))
        return replace(
            support,
            known=support.status in FAILURES and support.status == before,
            regressed=support.status == "unsupported" and before == "pass",
        )
