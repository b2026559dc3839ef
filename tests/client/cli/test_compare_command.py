import json

import numpy as np
import pytest

from opscope.client.cli.main import main
from opscope.hooks import capture, wrap_primitive

pytestmark = pytest.mark.numpy1


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Runs the command beside the traces `right` and `wrong`, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name, scale in (("right", 1), ("wrong", 1.05)):
        with capture() as trace:
            x = wrap_primitive(np.multiply, "scale")(np.arange(50.0), scale)
            for _ in range(20):
                x = wrap_primitive(np.negative, "negate")(x)
        trace.save(name)
    return lambda *words: (main(["compare", *words]), *capsys.readouterr())


def test_the_exit_status_says_whether_the_traces_diverge(compare, tmp_path):
    assert compare("right", "right")[0] == 0
    status, out, _ = compare("right", "wrong", "--json", "r.json", "--html", "r.html")
    assert status == 1
    assert "in B it is 1.05 times as large" in out
    assert out.endswith("1 finding; 21 records compared, 20 inherit a difference\nWrote r.html, r.json\n")
    assert json.loads((tmp_path / "r.json").read_text())["findings"][0]["record"] == "scale.0.forward"
    assert "inherits from scale.0.forward" in (tmp_path / "r.html").read_text()
    assert compare("right", "wrong", "--accept", "r.json")[0] == 0


def test_a_trace_that_was_cut_short_is_compared_and_says_so(compare, tmp_path):
    whole = (tmp_path / "right").read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-20])
    status, out, _ = compare("right", "cut")
    assert status == 2
    assert "No findings so far" in out
    assert "B: " in out
    assert "cut" in out.split("B: ")[-1]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["right", "missing"], "missing"),
        (["right", __file__], "test_compare_command.py"),
        (["right", "wrong", "--json", "wrong"], "would overwrite it"),
        (["right", "wrong", "--map", "old=new"], "A has no such module"),
    ],
)
def test_a_mistake_gets_one_message(compare, words, complaint):
    status, out, err = compare(*words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert complaint in err


def test_a_region_that_a_trace_did_not_see_leaves_the_comparison_incomplete(compare):
    with capture(path="gap"):
        wrap_primitive(np.tanh)(np.ones(3))
        with capture():
            pass
    status, out, _ = compare("gap", "gap")
    assert (status, "incomplete (2 regions not seen)" in out.splitlines()[-1]) == (0, True)
