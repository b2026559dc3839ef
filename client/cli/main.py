"""The `opscope` command.

Each command is a module here with `add_arguments(parser)` and `run(arguments) -> exit status`. Only the
one that was asked for is imported.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from opscope.client.errors import CLUSTER_AT_FAULT, USER_AT_FAULT, UsageError

COMMANDS = {
    "audit": "run TARGET on a device and name the op that went wrong",
    "watch": "stay on for a whole training run, and name the op behind its first NaN or Inf",
    "capture": "run TARGET on a device and write every op to a trace file",
    "show": "print a trace file as a table",
    "compare": "find where two traces begin to differ",
    "measure": "time TARGET on a device",
    "test": "run a table of operator cases on every matching device",
    "sweep": "run every op of PyTorch on every matching device, and show what works",
    "up": "start a cluster on this host",
    "down": "stop the cluster",
    "status": "show the workers, what they run, and the queue",
    "broker": "run a broker alone",
    "worker": "lend this host's devices to a broker",
    "keys": "add, list and revoke the keys that a broker admits",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # What follows `--` belongs to the user's script or to sbatch, and argparse must not read it.
    cut = words.index("--") if "--" in words else len(words)
    words, passed_on = words[:cut], words[cut + 1 :]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot spell is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments, unknown = _parser(words[0] if words else None).parse_known_args(words)
        if unknown:
            hint = "a script's own go after --" if "target" in arguments else "see --help"
            raise UsageError(f"unrecognized arguments: {' '.join(unknown)}; {hint}")
        arguments.passed_on = passed_on
        with _terminating_as_interrupt():
            status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt as interrupt:
        print("opscope: interrupted", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # As in `opscope show FILE | head`. Python would flush stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        return _explain(error)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, as CI and Slurm send it. A command keeps what it has found, as after Ctrl-C."""


@contextlib.contextmanager
def _terminating_as_interrupt() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():  # Only that one may handle signals.
        yield
        return
    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opscope",
        description="Run work on a pool of devices, and name the op that went wrong.",
        epilog="Exit status: 0 clean, 1 findings or failed cases, 2 your input or code is at fault, "
        "3 the cluster is.",
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _explain(error: Exception) -> int:
    """Prints an error and gives its exit status, which is never 1: that means findings."""
    import traceback

    from opscope.client.errors import OpscopeError

    if isinstance(error, OpscopeError):
        message, status = str(error), error.exit_status
    elif isinstance(error, OSError) and error.filename:
        message, status = f"{error.filename}: {error.strerror}", USER_AT_FAULT
    elif isinstance(error, UsageError | ValueError | OSError):
        message, status = str(error), USER_AT_FAULT
    elif isinstance(error, MemoryError):
        message, status = "there is not enough memory for this input", USER_AT_FAULT
    else:
        traceback.print_exception(error)
        message, status = "the error above is a bug in opscope", CLUSTER_AT_FAULT
    print(f"opscope: {message}", file=sys.stderr)
    return status
