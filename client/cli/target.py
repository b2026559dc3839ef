"""What the commands that run something share: TARGET, and the flags that say where it runs."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from opscope.broker.protocol import MOST_RANKS
from opscope.client.errors import UsageError
from opscope.client.request import Script

if TYPE_CHECKING:
    from opscope.client.client import Client

_FORMS = "file.py:function, package.module:function, script.py -- ARGS or -m package -- ARGS"
_LARGEST_SOURCE = 16 << 20
_MOST_SECONDS = 10**9  # The system's timers take little more.


def add_target_arguments(parser: argparse.ArgumentParser, ranks: bool = False) -> None:
    parser.add_argument("target", metavar="TARGET", nargs="?", help=_FORMS)
    parser.add_argument("-m", dest="module", metavar="PACKAGE", help="run this as `python -m` would")
    where = add_cluster_arguments(parser)
    if ranks:
        where.add_argument(
            "--nproc", metavar="N", type=_ranks, help="run it on N devices at once, as torchrun would"
        )


def add_cluster_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    where = parser.add_argument_group("where it runs")
    add_address_argument(where)
    where.add_argument("--device", metavar="SELECTOR", help="a kind (cuda), a device (cuda:2) or host/cuda:2")
    where.add_argument("--devices", metavar="LIST", help="start a private cluster on auto, or cuda:2,cuda:5")
    where.add_argument("--init", metavar="FILE", help="start a private cluster whose workers run FILE first")
    where.add_argument(
        "--timeout", metavar="SECONDS", type=_seconds, help="stop a request that runs for longer than this"
    )
    return where


def add_address_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--address", help="an endpoint or a connection file (default: OPSCOPE_ADDRESS, else your own cluster)"
    )


def target_of(arguments: argparse.Namespace) -> str | Script:
    """TARGET, with the mistakes that show without a worker refused before one is started."""
    target: str | None = arguments.target
    if (module := getattr(arguments, "module", None)) is not None:
        if target is not None:
            raise UsageError(
                f"-m {module} is the TARGET already; its own arguments, as {target}, go after --"
            )
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module) or module.endswith(".py"):
            raise UsageError(f"-m takes a module's name, such as package.train, and not {module!r}")
        return Script(module, tuple(arguments.passed_on), module=True)
    if target is None:
        raise UsageError(f"TARGET is required; write {_FORMS}")
    file, colon, function = target.rpartition(":")
    if os.path.isfile(target) or target.endswith(".py"):
        require_file(target)
        return Script(target, tuple(arguments.passed_on))
    if arguments.passed_on:
        raise UsageError(f"the words after -- are for a script, and {target} is not one")
    if colon and file.endswith(".py"):
        require_file(file)
        file = "module"
    if not all(part.isidentifier() for part in (f"{file}.{function}" if colon else target).split(".")):
        raise UsageError(f"{target!r} is not a TARGET; write {_FORMS}")
    if not colon and "." not in target:
        hint = f"did you mean {target}.py?" if os.path.isfile(f"{target}.py") else f"write {_FORMS}"
        raise UsageError(f"{target!r} is not a file, and names no function; {hint}")
    return target


def target_files(arguments: argparse.Namespace) -> list[str | None]:
    """The files that TARGET and the flags beside it may name, which no output may overwrite."""
    return [arguments.target, *cluster_files(arguments)]


def cluster_files(arguments: argparse.Namespace) -> list[str | None]:
    return [arguments.init, arguments.address or os.environ.get("OPSCOPE_ADDRESS")]


def require_file(path: str) -> None:
    """Refuses what cannot be a file of Python."""
    if not os.path.isfile(os.path.expanduser(path)):
        where = "" if os.path.isabs(path) else f" in {os.getcwd()}"
        raise UsageError(f"there is no file {path}{where}; check the path")
    if os.path.getsize(os.path.expanduser(path)) > _LARGEST_SOURCE:
        raise UsageError(f"{path} is larger than {_LARGEST_SOURCE >> 20} MiB, the limit for a Python file")


@contextlib.contextmanager
def connect(arguments: argparse.Namespace) -> Iterator[Client]:
    """A client of the cluster that the flags ask for. A private one lasts as long as the block."""
    from opscope.client.client import Client
    from opscope.client.cluster.local import LocalCluster

    address = arguments.address
    with contextlib.ExitStack() as stack:
        if arguments.devices is not None or arguments.init is not None:
            if address:
                raise UsageError("--devices and --init start a private cluster; leave them or --address out")
            if arguments.init is not None:
                require_file(arguments.init)
            devices = "auto" if arguments.devices is None else arguments.devices
            address = stack.enter_context(LocalCluster(devices, init=arguments.init)).address
        client = stack.enter_context(Client(address))
        nproc = getattr(arguments, "nproc", None)
        yield client.options(device=arguments.device, timeout=arguments.timeout, nproc=nproc)


def _ranks(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) <= MOST_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of devices from 1 to {MOST_RANKS:,}")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MOST_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds above 0 and up to {_MOST_SECONDS:,}"
    )
