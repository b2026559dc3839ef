"""`opscope watch`: stay on for a whole training run, and name the op behind its first NaN or Inf."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opscope.client.cli import launcher
from opscope.client.cli.audit import add_judging_arguments, references_of
from opscope.client.cli.outputs import check_repro_folder, output_path
from opscope.client.cli.report_files import ReportFiles, add_report_arguments
from opscope.client.cli.target import add_target_arguments, connect, require_file, target_files, target_of
from opscope.client.errors import CLEAN, USER_AT_FAULT
from opscope.client.request import Script
from opscope.hooks.watching.options import REPRO_FOLDER, Options

if TYPE_CHECKING:
    from opscope.client.report.report import Report
    from opscope.hooks.auditing.results import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser, ranks=True)
    parser.add_argument("--every", metavar="N", type=int, help="audit one step in N, too")
    parser.add_argument("--keep-going", action="store_true", help="let the run go on after a NaN or Inf")
    parser.set_defaults(ranks=None)  # Every rank is watched.
    add_judging_arguments(parser)
    report = add_report_arguments(parser)
    report.add_argument(
        "--repro",
        metavar="DIR",
        type=output_path,
        help=f"save a faulty step here, not in {REPRO_FOLDER}, with a script for each finding",
    )
    report.add_argument("--tensorboard", metavar="DIR", type=output_path, help="write the norms there too")
    report.add_argument("--strict", action="store_true", help="exit with 2 if the report is incomplete")


def run(arguments: argparse.Namespace) -> int:
    from opscope.client.own_watch import announce

    target, references = target_of(arguments), references_of(arguments)
    options = Options.of(
        every=arguments.every,
        keep_going=arguments.keep_going,
        quick=arguments.quick,
        repro=arguments.repro or REPRO_FOLDER,
        tensorboard=arguments.tensorboard,
    )
    check_repro_folder(arguments.tensorboard, "--tensorboard")
    files = ReportFiles(arguments, target_files(arguments), arguments.repro)
    wants_worker = any(
        getattr(arguments, flag) for flag in ("address", "device", "devices", "nproc", "timeout")
    )
    if launcher.own_rank(arguments) or (isinstance(target, Script) and not wants_worker):
        return _run_here(target, options, references, files, arguments)

    def found(findings: Sequence[Finding], so_far: Report) -> None:
        announce(findings)
        files.keep(so_far)

    with connect(arguments) as client:
        with files.keeping_findings():
            report = client.watch_on_worker(target, options, references, found)
        return files.deliver(report, strict=arguments.strict)


def _run_here(
    target: str | Script,
    options: Options,
    references: dict[str, str],
    files: ReportFiles,
    arguments: argparse.Namespace,
) -> int:
    """Of several ranks the lowest delivers the report, and exits with its status."""
    from opscope.client.own_watch import OwnWatch

    if arguments.init is not None:
        require_file(arguments.init)
    place, folder = launcher.own_rank(arguments), os.getcwd()
    own = OwnWatch("watch/command", options, references, arguments.init and os.path.abspath(arguments.init))
    own.on_finding = files.keep
    raised: BaseException | None = None
    try:
        launcher.run_init(arguments)
        with own.running(warm=True):
            launcher.run_here(target)
    except KeyboardInterrupt as interrupt:
        raised = interrupt
    except (Exception, SystemExit) as error:
        launcher.print_error(error)
        raised = error
    os.chdir(folder)  # The outputs were named from there.
    if place and place.world_size > 1 and not own.ranks:  # The ranks never met, so each has its own report.
        files.name_for_rank(place.rank)
    delivers = not (place and own.ranks) or place.rank == min(own.ranks)
    status = files.deliver(own.report, strict=arguments.strict) if delivers else CLEAN
    if isinstance(raised, KeyboardInterrupt):
        raise raised
    return USER_AT_FAULT if raised else status
