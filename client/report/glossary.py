"""The terms that a report uses. The terminal and the page explain each one where it first appears."""

from __future__ import annotations

import re
from collections.abc import Iterable

_KINDS = {
    "wrong": "further from the true result than rounding explains",
    "nonfinite": "the first op to give a NaN or Inf that does harm",
    "lossy": "rounded correctly, and yet information is destroyed",
    "diverged": "the two runs begin to differ here, by more than rounding explains",
    "drifted": "ranks that should hold the same values no longer do",
}
_TERMS = {
    "record": "one call of an op, or its backward; add.2.forward is the third add of its step",
    "allowance": "the error that correct rounding explains, for these inputs and this dtype",
    "replay": "the op run again in float64 on the host, from the same inputs",
    "ulp": "the gap between two neighbouring numbers of a dtype",
    "eps": "the gap between 1 and the next number of a dtype",
    "region": "a part of the program that runs as a whole, as a compiled graph does",
    "guard element": "one of those laid round an input, to catch a write outside it",
    "finite difference": "a slope measured by running the forward on slightly shifted inputs",
    "stage": "the part of the compiler that brings the fault in",
    "inherit": "to differ only as much as the inputs already do",
    "amplify": "to turn the inputs' rounding differences into a visible one, with no fault in the op",
    "unmatched": "in one run only",
    "relative error": "the norm of the difference between the runs, over the larger norm",
}
_FORMS = {"amplify": "amplif(y|ies)", "eps": r"\d+ eps"}


class Glossary:
    """Remembers which terms one report has explained so far."""

    def __init__(self) -> None:
        self._kinds, self._terms = dict(_KINDS), dict(_TERMS)

    def new_in(self, *texts: str) -> list[tuple[str, str]]:
        """The terms that appear in `texts` for the first time, each with its meaning."""
        text = " ".join(texts)
        found = [term for term in self._terms if _occurs(term, text)]
        return [(term, self._terms.pop(term)) for term in found]

    def of_finding(self, kind: str, message: str, facts: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """The same for a finding, whose kind is a term too."""
        own = [(kind, self._kinds.pop(kind))] if kind in self._kinds else []
        return own + self.new_in(message, *(part for fact in facts for part in fact))


def _occurs(term: str, text: str) -> bool:
    """As a word, and not as a part of a path such as `stages.0`."""
    return bool(re.search(rf"(?<!\w\.)\b{_FORMS.get(term, term)}s?\b(?!\.\w)", text, re.IGNORECASE))
