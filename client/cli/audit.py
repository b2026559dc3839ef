"""`opscope audit`: run TARGET on a device, and name the op that went wrong."""

from __future__ import annotations

import argparse
import os

from opscope.client.cli import launcher
from opscope.client.cli.filters import (
    add_bypass_argument,
    add_explain_argument,
    add_filter_arguments,
    filter_options,
)
from opscope.client.cli.outputs import output_path
from opscope.client.cli.report_files import ReportFiles, add_report_arguments
from opscope.client.cli.target import add_target_arguments, connect, require_file, target_files, target_of
from opscope.client.errors import CLEAN, USER_AT_FAULT
from opscope.client.request import Script
from opscope.hooks.ranks import Rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser, ranks=True)
    add_judging_arguments(parser)
    add_explain_argument(parser)
    add_bypass_argument(parser)
    report = add_report_arguments(parser)
    report.add_argument(
        "--repro", metavar="DIR", type=output_path, help="write a standalone script for each finding"
    )
    report.add_argument(
        "--strict", action="store_true", help="exit with 2 if a region was not seen or an op was not judged"
    )
    add_filter_arguments(parser)


def add_judging_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference",
        metavar="OP=MODULE:FUNCTION",
        action="append",
        default=[],
        type=_reference,
        help="a plain version of a custom op, to judge it by; may be repeated",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="for a large model: judge each kind of call once, and sample repeats and large ops",
    )


def references_of(arguments: argparse.Namespace) -> dict[str, str]:
    for _, name in arguments.reference:
        if (file := name.rpartition(":")[0]).endswith(".py"):
            require_file(file)
    return dict(arguments.reference)


def run(arguments: argparse.Namespace) -> int:
    from opscope.client.cli.console import progress
    from opscope.client.report.wording import count

    target, references = target_of(arguments), references_of(arguments)
    if place := launcher.own_rank(arguments):
        return _run_as_rank(target, references, place, arguments)
    files = ReportFiles(arguments, target_files(arguments), arguments.repro)
    with connect(arguments) as client:
        with files.keeping_findings(), progress("auditing") as show:
            report = client.audit(
                target,
                references=references,
                quick=arguments.quick,
                explain=arguments.explain,
                bypass=arguments.bypass,
                on_progress=lambda so_far: show(
                    0,
                    so_far.activity
                    or f"{count(len(so_far.verdicts), 'record')}, {count(len(so_far.findings), 'finding')}",
                ),
                **filter_options(arguments),
            )
        return files.deliver(report, strict=arguments.strict)


def _run_as_rank(
    target: str | Script, references: dict[str, str], place: Rank, arguments: argparse.Namespace
) -> int:
    """The lowest rank delivers the report, and exits with its status."""
    from opscope.client.in_process import OwnAudit
    from opscope.hooks.recording.filters import Filters

    files = ReportFiles(arguments, target_files(arguments), arguments.repro)
    filters = Filters.of(**filter_options(arguments))
    own = OwnAudit(
        "command", filters, references, arguments.bypass, quick=arguments.quick, explain=arguments.explain
    )
    init, raised = arguments.init and os.path.abspath(arguments.init), False

    def deliver() -> int:
        audited = [rank for rank in own.ranks or [place.rank] if filters.keeps_rank(rank)]
        if own.handed_over or place.rank != min(audited, default=None):
            return CLEAN
        if not own.ranks and place.world_size > 1:  # The ranks never met, so each has a report of its own.
            files.name_for_rank(place.rank)
        return files.deliver(own.report, strict=arguments.strict)

    try:
        launcher.run_init(arguments)
        with own.running(init, one_report=True):
            launcher.run_here(target)
    except KeyboardInterrupt:
        deliver()
        raise
    except (Exception, SystemExit) as error:
        launcher.print_error(error)
        raised = True
    status = deliver()
    return USER_AT_FAULT if raised else status


def _reference(text: str) -> tuple[str, str]:
    op, _, function = (part.strip() for part in text.partition("="))
    if not op or not function:
        raise argparse.ArgumentTypeError(f"write OP=MODULE:FUNCTION, as in Fused=plain:gelu, not {text!r}")
    return op, function
