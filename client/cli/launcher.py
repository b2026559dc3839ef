"""Runs TARGET in this process, where a launcher such as torchrun has given it its device and its peers."""

from __future__ import annotations

import argparse
import os
import runpy
import signal
import sys
from functools import partial

from opscope.client.cli.target import require_file
from opscope.client.errors import UsageError
from opscope.client.request import Script
from opscope.hooks.ranks import Rank, launched_rank

_init_globals: dict[str, object] = {}  # They own what the init file has registered.


def own_rank(arguments: argparse.Namespace) -> Rank | None:
    """None if TARGET is to run on a worker."""
    rank = None if arguments.address or arguments.devices else launched_rank()
    if rank and arguments.nproc:
        raise UsageError("a launcher has started this process as one rank already; leave --nproc out")
    if rank and arguments.ranks and min(arguments.ranks) >= rank.world_size:
        raise UsageError(f"--ranks names none of the job's ranks, which are 0 to {rank.world_size - 1}")
    if rank and arguments.init is not None:
        require_file(arguments.init)
    return rank


def run_init(arguments: argparse.Namespace) -> None:
    if arguments.init is not None:
        path = os.path.abspath(os.path.expanduser(arguments.init))
        sys.path.insert(0, os.path.dirname(path))
        _init_globals.update(runpy.run_path(path, run_name="__opscope_init__"))


def run_here(target: str | Script) -> None:
    from opscope.client.in_process import function_named

    os.register_at_fork(after_in_child=partial(_restore_sigterm, signal.getsignal(signal.SIGTERM)))
    try:
        if isinstance(target, Script):
            _run_script(target)
        else:
            sys.path.insert(0, os.getcwd())
            function_named(target)()
    except SystemExit as exit:
        if exit.code:
            raise
    finally:
        # A launcher ends every rank once one exits with an error, and this one has its files to finish.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def print_error(error: BaseException) -> None:
    from opscope.worker.execution.runner import Runner

    print(Runner.describe(error)[2], end="", file=sys.stderr)


def _restore_sigterm(commands_handler: object) -> None:
    """The command takes SIGTERM for an interrupt, which is not what a pool expects of its processes."""
    if signal.getsignal(signal.SIGTERM) is commands_handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _run_script(script: Script) -> None:
    sys.argv = [script.path, *script.argv]
    if script.module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script.path, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(script.path)))
        runpy.run_path(os.path.abspath(script.path), run_name="__main__")
