"""`opscope measure`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path

from opscope.client.cli.console import progress
from opscope.client.cli.target import add_target_arguments, connect, target_of
from opscope.client.errors import CLEAN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("--by-op", action="store_true", help="show which ops the time goes to")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--repeats", type=int, metavar="N", help="take exactly N samples")
    length.add_argument("--min-time", type=float, metavar="SECONDS", help="sample for at least this long")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the timing, with every sample")


def run(arguments: argparse.Namespace) -> int:
    target = target_of(arguments)
    with connect(arguments) as client, progress("measuring"):
        timing = client.measure(
            target, repeats=arguments.repeats, min_time=arguments.min_time, by_op=arguments.by_op
        )
    print(timing)
    if arguments.json:
        fields = {"median": timing.median, "iqr": timing.iqr, "warnings": timing.warnings}
        fields |= dataclasses.asdict(timing) | {"ops": [op._asdict() for op in timing.ops]}
        del fields["output"]
        arguments.json.write_text(json.dumps(fields, indent=1) + "\n")
    return CLEAN
