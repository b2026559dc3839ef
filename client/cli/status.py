"""`opscope status`: each worker, what it runs, and the queue."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any

from rich.table import Table

from opscope.broker.transport.address import default_file
from opscope.broker.transport.connection import ask_status
from opscope.client.cli.console import console
from opscope.client.cli.target import add_address_argument
from opscope.client.errors import CLEAN, BrokerLost
from opscope.hooks.printable import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    address = arguments.address or os.environ.get("OPSCOPE_ADDRESS")
    if not address and not default_file().exists():
        raise BrokerLost("no cluster is running; start one with `opscope up`, or give --address")
    try:
        status = ask_status(address or default_file())
    except ConnectionError as error:
        raise BrokerLost(str(error)) from None
    if arguments.json:
        print(json.dumps(status, indent=2))
    else:
        _show(status)
    return CLEAN


def _show(status: dict[str, Any]) -> None:
    workers, queue = status["workers"], status["queue"]
    rows = [[w["device"], w["host"], w["pid"] or "", w["state"], *_request(w["request"])] for w in workers]
    _table(["device", "host", "pid", "state", "request", "runs", "client", "for"], rows)
    for worker in workers:
        if worker["problem"]:
            lines = f"The worker of {worker['host']}/{worker['device']} {worker['problem']}".splitlines()
            print("", *map(printable, lines), sep="\n")
    if not workers:
        print("No worker has joined.")
    more = f", of which the first {len(queue)} are" if status["queued"] > len(queue) else ""
    print(f"\nQueue: {status['queued']} waiting{more}" if queue else "\nQueue: empty")
    rows = [[*_request(request), _wanted(request)] for request in queue]
    _table(["request", "runs", "client", "for", "wants"], rows)


def _request(request: dict[str, Any] | None) -> list[str]:
    return (
        [request["id"], request["label"], request["client"], f"{request['seconds']:.1f} s"] if request else []
    )


def _wanted(request: dict[str, Any]) -> str:
    selector: str = request["selector"] or "any"
    return f"{request['nproc']} of {selector}" if "nproc" in request else selector


def _table(names: list[str], rows: list[list[Any]]) -> None:
    table = Table(*names, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    if rows:
        console().print(table)
