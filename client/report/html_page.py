"""A report as one HTML file.

Findings are written as HTML. The records are data, from which the page's script draws only what is in view.
"""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from opscope.client.report import wording
from opscope.client.report.templating import templates
from opscope.client.report.view import Row, View

_MOST_FINDINGS = 200


def page(view: View) -> str:
    folder = files(__package__) / "templates"
    script = (folder / "report.js").read_text(encoding="utf-8")
    environment = templates(html=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html").render(
        view=view,
        wording=wording,
        most=_MOST_FINDINGS,
        data={"score": view.score, "limit": view.limit, "figures": view.figures, **_packed(view.rows())},
        style=(folder / "report.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _packed(rows: Iterable[Row]) -> dict[str, Any]:
    """The rows, with each text that repeats replaced by its position in `texts`."""
    texts: dict[str, int] = {}
    places: dict[tuple[str, int], str] = {}
    packed = []
    for verdict, state, remark, figures in rows:
        if (verdict.file, verdict.line) not in places:
            places[verdict.file, verdict.line] = wording.place(verdict)
        shared = (verdict.module, places[verdict.file, verdict.line], state, remark)
        packed.append(
            [
                verdict.record,
                verdict.step,
                *(texts.setdefault(text, len(texts)) for text in shared),
                *map(_short, (verdict.score, *figures)),
            ]
        )
    return {"texts": list(texts), "rows": packed}


def _short(number: float | None) -> float | None:
    # Seven digits, because a cosine is all nines before that.
    return float(f"{number:.7g}") if number is not None and math.isfinite(number) else None
