"""`opscope compare`: where two traces begin to differ."""

from __future__ import annotations

import argparse

from opscope.client.cli.report_files import ReportFiles, add_report_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="FILE_A", help="the trace to compare against, such as the plain run")
    parser.add_argument(
        "b", metavar="FILE_B", help="the other trace; either may be the -o name of a run with ranks"
    )
    parser.add_argument(
        "--map",
        metavar="PATH_A=PATH_B",
        action="append",
        default=[],
        type=_renaming,
        help="B's name for a module of A, and so for those inside it; may be repeated",
    )
    add_report_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from opscope.client.cli.console import progress
    from opscope.client.comparison.compare import compare
    from opscope.client.comparison.run import trace_files

    files = ReportFiles(arguments, inputs=[*trace_files(arguments.a), *trace_files(arguments.b)])
    with files.keeping_findings(), progress("comparing", total=100) as show:
        report = compare(
            arguments.a,
            arguments.b,
            mapping=dict(arguments.map),
            on_progress=lambda done, total: show(100 * done // total, f"{done:,} of {total:,} records"),
        )
    return files.deliver(report)


def _renaming(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write PATH_A=PATH_B, as in encoder.ln=encoder.norm, not {text!r}")
    return old.strip(), new.strip()
