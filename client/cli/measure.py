"""`opscope measure`."""

from __future__ import annotations

import argparse
import dataclasses
import json

from opscope.client.cli.console import progress
from opscope.client.cli.outputs import check_outputs, output_path
from opscope.client.cli.target import add_target_arguments, connect, target_files, target_of
from opscope.client.errors import CLEAN, UsageError
from opscope.hooks.files import write_text

_MOST_REPEATS = 10**8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("--by-op", action="store_true", help="show which ops the time goes to")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--repeats", type=int, metavar="N", help="take exactly N samples")
    length.add_argument("--min-time", type=float, metavar="SECONDS", help="sample for at least this long")
    parser.add_argument(
        "--json", type=output_path, metavar="FILE", help="write the timing, with every sample"
    )


def run(arguments: argparse.Namespace) -> int:
    target = target_of(arguments)
    if (arguments.repeats or 0) > _MOST_REPEATS:
        raise UsageError(f"--repeats is past the limit of {_MOST_REPEATS:,} samples; give --min-time instead")
    check_outputs([arguments.json], target_files(arguments))
    with connect(arguments) as client, progress("measuring"):
        timing = client.measure(
            target, repeats=arguments.repeats, min_time=arguments.min_time, by_op=arguments.by_op
        )
    fields = {"median": timing.median, "iqr": timing.iqr, "warnings": timing.warnings}
    fields |= dataclasses.asdict(timing) | {"ops": [op._asdict() for op in timing.ops]}
    del fields["output"]
    try:
        if arguments.json:
            write_text(arguments.json, json.dumps(fields, indent=1) + "\n")
    finally:
        print(timing)
    return CLEAN
