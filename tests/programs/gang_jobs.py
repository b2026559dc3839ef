"""Jobs for the ranks of a gang, which need no framework."""

import os
import signal
import time
from pathlib import Path


def place(*names):
    return {name: os.environ.get(name) for name in names}


def wait_for_all(folder):
    """Returns only if every rank runs at the same time."""
    Path(folder, f"{os.environ['RANK']}.{os.getpid()}").touch()
    while len({path.stem for path in Path(folder).iterdir()}) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.005)
    return int(os.environ["RANK"])


def fail(folder, culprit, how):
    """The other ranks hang, as they would in a collective."""
    if wait_for_all(folder) != culprit or how == "hang":
        time.sleep(300)
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("planned")


def fail_after_the_victim(folder):
    """Rank 0 is heard first, and only says that it has lost rank 1."""
    if wait_for_all(folder) == 0:
        raise RuntimeError("Connection closed by peer [127.0.0.1]:4000")
    time.sleep(0.3)
    raise ValueError("planned")


def die_at_first(marker):
    if os.environ["RANK"] == "1" and not os.path.exists(marker):
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return int(os.environ["RANK"])


def hang_alone(culprit):
    if int(os.environ["RANK"]) == culprit:
        time.sleep(300)
