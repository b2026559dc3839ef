"""What every page has: one HTML file with a heading, a card for each finding, its styles and its script."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple

from opscope.client.report.glossary import Glossary
from opscope.client.report.templating import templates
from opscope.client.report.view import Tone

_ASSETS = (
    "styles/frame.css",
    "styles/cards.css",
    "scripts/elements.js",
    "scripts/figures.js",
    "scripts/links.js",
    "scripts/printing.js",
)


class Heading(NamedTuple):
    title: str
    headline: str
    tone: Tone
    remarks: Sequence[tuple[str, str]] = ()
    aside: str = ""
    terms: Sequence[tuple[str, str]] = ()
    """Words of the headline that have a meaning of their own on this page, each with that meaning."""


@dataclass(frozen=True, slots=True)
class Card:
    """One finding, as a page shows it."""

    id: str
    """The fragment of a link to it."""
    kind: str
    label: str
    title: str
    message: str
    facts: Sequence[tuple[str, str]]
    links: Sequence[tuple[str, str]]
    """Each a text and the fragment that it leads to."""
    known: bool
    unfolded: bool
    place: str = ""
    source: Sequence[tuple[int, str]] = ()
    blamed: Collection[int] = ()
    """The numbers of the lines of `source` that are at fault."""


def framed(
    template: str, heading: Heading, cards: Sequence[Card], assets: Sequence[str], **content: Any
) -> str:
    """`template` extends `frame.html`. `assets` are its own style sheets and scripts, in order."""
    folder = files(__package__) / "templates"
    style, script = (
        "\n".join(
            (folder / name).read_text(encoding="utf-8")
            for name in dict.fromkeys((*_ASSETS, *assets))
            if name.endswith(suffix)
        )
        for suffix in (".css", ".js")
    )
    script = f'"use strict";\n{script}'
    environment = templates(html=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(template).render(
        heading=heading,
        cards=cards,
        glossary=Glossary(),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **content,
    )
