import ctypes
import io
import os
import subprocess
import sys

import pytest

from opscope.client import RemoteError


def test_python_c_and_child_output_arrives_in_order_before_the_result(client, capsys):
    def chatter():
        print("python é")
        subprocess.run(["echo", "child"])
        print("error", file=sys.stderr)
        print("unfinished", end=" ", flush=True)
        ctypes.CDLL(None).printf(b"from C")

    client.run(chatter)
    assert capsys.readouterr() == ("python é\nchild\nunfinished from C", "error\n")


def test_much_output_with_the_gil_held_does_not_hang(client, capsys):
    def flood():
        return ctypes.PyDLL(None).write(1, b"x" * 500_000, 500_000)

    assert client.run(flood) == len(capsys.readouterr().out) == 500_000


def test_what_was_printed_before_an_error_arrives(client, capsys):
    with pytest.raises(RemoteError):
        client.run(lambda: (os.write(2, b"not text \xff"), print("last", end=""), 1 / 0))
    assert capsys.readouterr() == ("last", "not text \ufffd")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: sys.stdout.close(),
        lambda: setattr(sys, "stdout", io.TextIOWrapper(sys.stdout.detach())),
        lambda: setattr(sys, "stdout", io.TextIOWrapper(sys.stdout.buffer)),
    ],
)
def test_a_job_that_spoils_stdout_does_not_silence_the_next(client, capsys, spoil):
    one = client.options(device="cpu:0")
    one.run(spoil)
    one.run(print, "heard")
    assert capsys.readouterr().out == "heard\n"
