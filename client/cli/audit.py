"""`opscope audit`: run TARGET on a device, and name the op that went wrong."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.client.cli.filters import add_filter_arguments, filter_options
from opscope.client.cli.report_files import ReportFiles, add_report_arguments, output_path
from opscope.client.cli.target import add_target_arguments, connect, target_of
from opscope.client.errors import OpscopeError, UsageError

if TYPE_CHECKING:
    from opscope.client.report.report import Report
    from opscope.client.request import Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument(
        "--reference",
        metavar="OP=MODULE:FUNCTION",
        action="append",
        default=[],
        type=_reference,
        help="a plain version of a custom op, to judge it by; may be repeated",
    )
    add_report_arguments(parser).add_argument(
        "--repro", metavar="DIR", type=output_path, help="write a standalone script for each finding"
    )
    add_filter_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    target = target_of(arguments)
    files = ReportFiles(arguments, inputs=[arguments.target.rpartition(":")[0] or arguments.target])
    if arguments.repro and arguments.repro.is_file():
        raise UsageError(f"--repro takes a folder, and {arguments.repro} is a file")
    try:
        report = _audit(target, arguments)
    except OpscopeError as error:
        if error.report is not None:
            _deliver(error.report, files, arguments)
        raise
    return _deliver(report, files, arguments)


def _audit(target: Target, arguments: argparse.Namespace) -> Report:
    from opscope.client.cli.console import progress
    from opscope.client.report.wording import count

    filters = filter_options(arguments)
    with progress("auditing") as show, connect(arguments) as client:
        return client.audit(
            target,
            references=dict(arguments.reference),
            on_progress=lambda so_far: show(
                0, f"{count(len(so_far.verdicts), 'record')}, {count(len(so_far.findings), 'finding')}"
            ),
            **filters,
        )


def _deliver(report: Report, files: ReportFiles, arguments: argparse.Namespace) -> int:
    repros: list[Path] = []
    try:
        if arguments.repro:
            repros = report.save_repros(arguments.repro, init=arguments.init)
    finally:  # A full disk must not cost the verdict.
        status = files.deliver(report, repros)
    return status


def _reference(text: str) -> tuple[str, str]:
    op, _, function = (part.strip() for part in text.partition("="))
    if not op or not function:
        raise argparse.ArgumentTypeError(f"write OP=MODULE:FUNCTION, as in Fused=plain:gelu, not {text!r}")
    return op, function
