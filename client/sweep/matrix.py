"""The support matrix, op by dtype, and its lines for a terminal."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from opscope.client.report.explanation import ADVICE
from opscope.client.report.glossary import Glossary
from opscope.client.report.terminal import term_lines
from opscope.client.report.wording import count
from opscope.client.sweep.plan import DTYPES
from opscope.client.sweep.support import FAILURES, Support
from opscope.hooks.printable import printable

_STYLES = {
    "pass": "green",
    "wrong": "bold red",
    "crash": "bold magenta",
    "unsupported": "yellow",
    "unchecked": "dim",
}
_MOST_OPS_IN_FULL = 60
_NOT_DEFINED = "-"


class Matrix:
    def __init__(self, results: Sequence[Support], complete: bool) -> None:
        self.results, self.complete = results, complete
        present = {result.dtype for result in results}
        self.dtypes = [dtype for dtype in DTYPES if dtype in present] + sorted(present - {*DTYPES})
        self.rows: dict[str, dict[str, Support]] = defaultdict(dict)
        for result in results:
            self.rows[result.op][result.dtype] = result
        self.counts = Counter[str](result.status for result in results)
        self.devices = sorted({f"{result.host}/{result.device}" for result in results if result.device})
        failures = [result for result in results if result.status in FAILURES or result.regressed]
        self.failures = sorted(failures, key=lambda result: result.is_new_failure)

    @property
    def headline(self) -> str:
        text = totals(self.counts)
        if known := sum(result.known for result in self.results):
            text += f" ({known:,} known)"
        return text if self.complete else f"Stopped early: {text} so far"

    def lines(self, seconds: float) -> Iterator[Text]:
        """The matrix, then the failures with the new ones last, where the eye lands, then the totals."""
        yield from self._table()
        glossary = Glossary()
        for result in self.failures:
            remark = " (known)" if result.known else ""
            if result.regressed:
                remark = " (passed before)"
            title = printable(f" {result.op} {result.dtype}{remark}")
            yield Text.assemble((result.status.upper(), _STYLES[result.status]), (title, "bold"))
            yield from (Text(f"      {printable(line)}") for line in result.details)
            yield from term_lines(glossary.of_finding(result.status, "\n".join(result.details), ()), " " * 6)
        if any(result.lacks_explanation for result in self.failures):
            yield Text(ADVICE, "dim")
        lost = Counter(result.message for result in self.results if not result.fingerprint)
        for message, cells in lost.most_common(3):
            yield Text(printable(f"{count(cells, 'cell')} unchecked: {message}"), "yellow")
        cases = count(sum(result.cases for result in self.results), "case")
        tone = "wrong" if any(result.is_new_failure for result in self.failures) else "pass"
        line = f"{self.headline}; {cases} in {seconds:.1f} s on {count(len(self.devices), 'device')}"
        yield Text(line, _STYLES[tone if self.complete else "unsupported"])

    def _table(self) -> Iterator[Text]:
        shown = self.rows
        if len(shown) > _MOST_OPS_IN_FULL:
            shown = {op: row for op, row in shown.items() if any(r.status != "pass" for r in row.values())}
        first = max(map(len, ["op", *shown]))
        width = max(map(len, [*self.counts, *self.dtypes, _NOT_DEFINED])) + 2
        if shown:
            yield Text(
                "op".ljust(first + 2) + "".join(printable(d).ljust(width) for d in self.dtypes).rstrip(),
                "bold",
            )
        for op, row in shown.items():
            statuses = [row[dtype].status if dtype in row else _NOT_DEFINED for dtype in self.dtypes]
            cells = [(status.ljust(width), _STYLES.get(status, "dim")) for status in statuses]
            line = Text.assemble(printable(op).ljust(first + 2), *cells)
            line.rstrip()
            yield line
        if hidden := len(self.rows) - len(shown):
            yield Text(f"Not listed, since they pass in every dtype: {count(hidden, 'op')}", "green")


def totals(counts: Mapping[str, int]) -> str:
    return ", ".join(
        f"{counts[status]:,} {status}" for status in _STYLES if counts[status] or status == "pass"
    )
