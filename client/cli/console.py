"""How commands print: results on stdout, progress on stderr, and both plain when piped."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from opscope.hooks.printable import printable

# A pipe has no edge, so nothing is wrapped or cut to fit one.
_PIPE_WIDTH = 10_000


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which means findings."""
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup in strings. Pass users' text through `printable` first."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return _Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


@contextmanager
def progress(action: str, total: int | None = None) -> Iterator[Callable[[int, str], None]]:
    """Shows a bar on a terminal until the block ends, and gives `show(done, text)` to move it.

    Without a `total` the bar pulses. Any thread may call `show`, as often as it likes.
    """
    bar = Progress(
        TextColumn("{task.description}", style="bold", markup=False),
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[text]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=console(stderr=True),
        expand=True,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Else a job's prints would leave their pipe for stderr.
    )
    task = bar.add_task(printable(action), total=total, text="")
    with bar if sys.stderr.isatty() else nullcontext():
        yield lambda done, text: bar.update(task, completed=done, text=printable(text))
