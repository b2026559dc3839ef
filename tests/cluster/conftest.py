"""Hosts made of network namespaces. Nothing here touches the network of the machine that runs the tests."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

OPSCOPE = Path(sys.executable).with_name("opscope")


class Host:
    """A nameless namespace with loopback alone. It goes away with its last process."""

    def __init__(self, stack, environment):
        self._stack = stack
        self.environment = environment
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", "hostname localhost && echo ready && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(holder)
        if not holder.stdout.readline():
            pytest.skip("network namespaces cannot be made here")
        self.pid = holder.pid
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *words, check=True):
        done = subprocess.run(self._inside(words), env=self.environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

    def start(self, *words):
        process = self._stack.enter_context(subprocess.Popen(self._inside(words), env=self.environment))
        self._stack.callback(process.send_signal, signal.SIGINT)
        return process

    def _inside(self, words):
        program = OPSCOPE if words[0] == "opscope" else words[0]
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", *map(str, (program, *words[1:]))]


@pytest.fixture(scope="module")
def folder():
    """Short enough for sockets."""
    with tempfile.TemporaryDirectory(prefix="opscope-", dir="/tmp") as path:
        yield Path(path)


@pytest.fixture(scope="module")
def new_host(folder):
    if os.geteuid() or not all(map(shutil.which, ("unshare", "nsenter", "ip", "tc"))):
        pytest.skip("needs root, util-linux and iproute2")
    with contextlib.ExitStack() as stack:
        yield lambda **more: Host(stack, {**os.environ, "OPSCOPE_HOME": str(folder / "my home"), **more})
