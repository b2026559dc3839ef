import json
import math

import pytest

from opscope.client.report.watch_report import WatchReport
from opscope.hooks.auditing.results import Outcome
from opscope.hooks.watching.log import Course

NAME = "<img src=x></script>"
NORMS = {
    "steps": [0, 1, 2],
    "loss": [2.0, 1.0, math.nan],
    "gradient_norm": [1.0, 0.0, math.inf],
    "modules": {
        "embed": {"gradient": [1.0, 1.0, None], "weight": [5.0, None, None]},
        NAME: {"gradient": [1e-4, 1e-4, math.nan], "weight": [7.0, None, None]},
    },
}


@pytest.fixture
def report():
    return WatchReport(Outcome(), Course(steps=3, events=[{"step": 2, "what": NAME}], norms=NORMS))


def test_the_json_is_strict_and_has_the_norms(report, tmp_path):
    report.save_json(tmp_path / "watch.json")
    written = json.loads((tmp_path / "watch.json").read_text(), parse_constant=pytest.fail)
    assert written["norms"]["loss"] == [2, 1, "nan"] and written["checked"] == 3 and written["complete"]


@pytest.mark.slow
def test_the_page_plots_each_module_and_names_the_one_under_the_pointer(report, opened):
    page = opened(report)
    by_module = page.locator("#curves figure").nth(2)
    assert by_module.locator("path").count() == 2
    box = by_module.locator("svg").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] * 0.85)
    assert by_module.locator("output").text_content() == f"1.0e-4 at step 1 · {NAME}"
    page.fill("#norms-search", "EMB")
    assert by_module.locator("path").count() == 1 and page.text_content("#norms-matches") == "1 module"


@pytest.mark.slow
def test_the_norms_can_be_read_by_keyboard_and_a_search_cuts_no_number_short(opened):
    layers = {f"h.{n}": {"gradient": [n, n + 0.5, None], "weight": [1, None, None]} for n in (1, 2, 10)}
    page = opened(WatchReport(Outcome(), Course(steps=3, norms=NORMS | {"modules": layers})))
    by_module = page.locator("#curves figure").nth(2)
    by_module.locator("svg").focus()
    for key in ("End", "ArrowDown"):
        page.keyboard.press(key)
    assert by_module.locator("output").text_content() == "2.5 at step 1 · h.2"
    for query, matches in {"h.1": "1 module", "h.1*": "2 modules"}.items():
        page.fill("#norms-search", query)
        assert page.text_content("#norms-matches") == matches
