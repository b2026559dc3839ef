"""Huge, damaged and empty files get one line that names them, within 2 GiB of memory."""

import resource
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from opscope.client.cli.main import main
from opscope.hooks import capture

FIXTURES = Path(__file__).parents[2] / "fixtures"
FLAGS = [
    "audit FILE",
    "audit model.py:step --accept FILE",
    "audit model.py:step --init FILE",
    "audit model.py:step --address FILE",
    "compare FILE FILE",
    "show FILE",
    "test FILE",
    "test cases.csv --resume --json FILE",
]
CAPPED = """
import contextlib, io, sys
from opscope.client.cli.main import main
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        print(main(command.split()), said.getvalue(), end="")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text("def step(): pass")
    Path("cases.csv").write_text('api_name,tensor_view_shapes,tensor_dtypes\nnumpy.tanh,"((8,),)",fp32')


def capped(*commands):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *commands],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def sparse(name, start=b""):
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(5 << 30)


def test_a_huge_file_is_refused_by_every_flag():
    sparse("huge")
    said = capped(*(command.replace("FILE", "huge") for command in FLAGS))
    assert [(line[:10], "huge" in line) for line in said] == [("2 opscope:", True)] * len(FLAGS)


def test_a_length_in_a_damaged_trace_is_not_believed():
    sparse(
        "damaged", (FIXTURES / "trace-v1.opscope").read_bytes()[:12] + struct.pack("<cQQ", b"R", 4 << 30, 0)
    )
    assert "is empty: it has no records to compare. It was cut short" in capped("compare damaged damaged")[0]


def test_a_table_past_its_limits_is_refused(capsys):
    import openpyxl

    Path("long.csv").write_bytes(b"\n" * (2 << 20))
    book = openpyxl.Workbook()
    book.active["XFD1048576"] = "stray"
    book.save("wide.xlsx")
    assert (main(["test", "long.csv"]), main(["test", "wide.xlsx"])) == (2, 2)
    lines, cells = capsys.readouterr().err.splitlines()
    assert "long.csv: it has more than 1,048,576 lines" in lines and "XFD1048576" in cells


@pytest.mark.parametrize(
    "text",
    [
        "[" * 100_000,
        '{"version": 1, "cases": [3], "findings": [3]}',
        (FIXTURES / "cases-v1.json").read_text().replace('"pass"', "null"),
    ],
    ids=["deep", "other items", "other values"],
)
@pytest.mark.parametrize("command", [FLAGS[1], FLAGS[-1]])
def test_damaged_json_is_named(capsys, command, text):
    Path("FILE").write_text(text)
    assert main(command.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "FILE" in line


def test_an_empty_trace_is_named(capsys):
    with capture(path="empty.opscope"):
        pass
    assert main(["compare", str(FIXTURES / "trace-v1.opscope"), "empty.opscope"]) == 2
    assert "B (empty.opscope) is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "capture model.py:step -o run.opscope --steps HUGE",
        "test cases.csv --timeout HUGE",
        "test cases.csv --repeat HUGE",
        "measure model.py:step --repeats HUGE",
    ],
)
def test_a_huge_number_is_refused_with_its_flag(cli, command):
    done = cli(*command.replace("HUGE", "9" * 30).split())
    assert (done.returncode, command.split()[-2] in done.stderr.splitlines()[-1]) == (2, True)
