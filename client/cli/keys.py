"""`opscope keys`: who may reach the user's broker over TCP."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from opscope.broker.transport.auth import ROLES
from opscope.client.cluster.service import access
from opscope.client.errors import CLEAN, UsageError
from opscope.hooks.printable import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    add = actions.add_parser("add", help="admit a new key, and write its connection file")
    add.add_argument("name", metavar="NAME")
    add.add_argument("--role", choices=ROLES, default="client", help="what it may join as (default: client)")
    add.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: NAME.json")
    add.add_argument(
        "--endpoint",
        metavar="HOST:PORT",
        help="where its holder reaches the broker (default: as --listen said)",
    )
    add.set_defaults(action=_add)
    actions.add_parser("list", help="list the admitted keys").set_defaults(action=_list)
    revoke = actions.add_parser("revoke", help="withdraw a key, and dismiss whoever is connected with it")
    revoke.add_argument("name", metavar="NAME")
    revoke.set_defaults(action=_revoke)


def run(arguments: argparse.Namespace) -> int:
    arguments.action(arguments)
    return CLEAN


def _add(arguments: argparse.Namespace) -> None:
    endpoint = (
        access.Listen.parse(arguments.endpoint).to_connect() if arguments.endpoint else access.announced()
    )
    if endpoint is None or endpoint.endswith(":0"):
        raise UsageError(
            "the broker's port is not known; start the cluster with --listen HOST:PORT first, "
            "or give --endpoint HOST:PORT"
        )
    path = arguments.output or Path(f"{arguments.name}.json")
    if path.exists():
        raise UsageError(f"{path} exists; remove it, or name another file with -o")
    access.admit(arguments.name, arguments.role, endpoint, path)
    command = "worker" if arguments.role == "worker" else "status"
    print(f"Wrote {path}, a {arguments.role}'s key for {endpoint}. Keep it secret.")
    if arguments.role == "client":
        print("Whoever holds it can run any code as the workers' user.")
    print(f"On its holder's host: opscope {command} --address {shlex.quote(path.name)}")


def _list(arguments: argparse.Namespace) -> None:
    keys = access.keyring().entries()
    width = max((len(key.name) for key in keys), default=0)
    for key in keys:
        print(printable(f"{key.name:{width}}  {key.role}  {key.public_key}"))
    if not keys:
        print("No key is admitted. Add one with `opscope keys add NAME`.")


def _revoke(arguments: argparse.Namespace) -> None:
    access.keyring().revoke(arguments.name)
    print(f"Revoked {arguments.name}.")
