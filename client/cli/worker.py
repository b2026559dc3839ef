"""`opscope worker`: lends this host's devices to a broker."""

from __future__ import annotations

import argparse
import os
import socket
import sys
from pathlib import Path

from opscope.broker.logs import log_to
from opscope.broker.transport.address import default_file, resolve
from opscope.client.cli.target import add_address_argument, require_file
from opscope.client.errors import CLEAN
from opscope.worker.devices import discover
from opscope.worker.supervision.supervisor import Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_argument(parser)
    add_device_arguments(parser)
    parser.add_argument("--host", metavar="NAME", help="this host's name in the pool (default: its own)")


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        metavar="LIST",
        default="auto",
        help="auto (the default), or a list such as cuda:2,cuda:5",
    )
    parser.add_argument(
        "--init", metavar="FILE", help="a file that each worker runs before its first request"
    )


def init_file(arguments: argparse.Namespace) -> str | None:
    if arguments.init is None:
        return None
    require_file(arguments.init)
    return str(Path(arguments.init).expanduser().absolute())


def run(arguments: argparse.Namespace) -> int:
    log_to(sys.stderr, "info")
    if address := arguments.address or os.environ.get("OPSCOPE_ADDRESS"):
        resolve(address)  # The supervisor would take a wrong path for a broker that has yet to start.
    host = arguments.host
    if not host and (job := os.environ.get("SLURM_JOB_ID")):
        host = f"{socket.gethostname()}.{job}"
    devices = discover(arguments.devices, init=bool(arguments.init))
    Supervisor(address or str(default_file()), devices, init_file(arguments), host).serve()
    return CLEAN
