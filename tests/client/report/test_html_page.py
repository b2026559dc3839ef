"""The HTML report as a whole, in real Chromium: its cards and links, on paper and on a phone."""

import numpy as np
import pytest

from opscope.client import Report, compare
from opscope.hooks import capture, wrap_primitive
from opscope.hooks.auditing.ranks.merge import merged
from opscope.hooks.auditing.results import Outcome, Unchecked, Verdict

expect = pytest.importorskip("playwright.sync_api").expect

PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
CUT_OFF = "cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth).map(cell => cell.textContent)"


def test_a_finding_shows_its_source_and_leads_to_its_record(opened, report_of, finding):
    page = opened(report_of(finding(), fine=300, unchecked=[Unchecked("rand.0.forward", "rand", "random")]))
    assert page.inner_text("h1") == "1 finding; 301 of 302 records checked on cpu:0"
    assert page.inner_text("code.blamed") == "    return F.gelu(x)"
    assert page.inner_text("header .aside") == "Nothing to judge: random (1)"
    page.click("text=Show among the records")
    expect(page.locator("[aria-selected=true]")).to_contain_text("gelu.1.forward")
    expect(page.locator("[aria-selected=true]")).to_be_in_viewport()


def test_markup_in_names_stays_text(opened, report_of, finding):
    name = '</script><script>console.log(1)</script><!--<img src=x onerror="console.log(2)">\'{{ 7 }}'
    fields = dict.fromkeys(("record", "op", "module", "module_type", "file", "message"), name)
    page = opened(report_of(finding(**fields, source=((27, name),)), notes=[name]))
    page.click("text=Show among the records")
    for selector in ("summary", "code.blamed", "figcaption", "#remarks", "[aria-selected=true] .name"):
        assert name in page.text_content(selector)
    assert page.locator("script, img").count() == 2


def test_a_report_with_no_records_opens(opened, report_of):
    assert opened(report_of(fine=0)).inner_text("#matches") == "0 records"


def test_a_notebook_gets_the_working_page_in_a_frame(opened, training):
    frame = opened(f"<!doctype html>{training._repr_html_()}").frame_locator("iframe")
    frame.locator("#finding-2 >> text=Show among the records").click()
    frame.locator("[aria-selected=true] a").click()
    expect(frame.locator("#finding-2 summary")).to_be_focused()


def test_a_link_to_a_finding_unfolds_its_card(opened, training):
    page = opened(training, "#finding-4")
    expect(page.locator("#finding-4 .message")).to_be_in_viewport()
    expect(page.locator("#finding-5 .message")).to_be_hidden()
    page.click("#finding-5 summary")
    page.click("#finding-5 >> text=Link to this finding")
    assert page.url.endswith("#finding-5")


def test_a_card_names_the_step_and_the_argument_and_explains_each_term_once(opened, training):
    page = opened(training)
    assert page.inner_text("#finding-2 summary").endswith("in transformer.h.1.norm (LayerNorm), step 1")
    assert "the gradient of the bias" in page.text_content("#finding-2 .message")
    assert "gradient of the bias at [3]" in page.inner_text("#finding-2 .facts")
    assert page.locator("#finding-1 .terms dt").all_inner_texts() == ["lossy"]
    assert page.locator("#finding-2 .terms dt").all_inner_texts() == ["wrong", "allowance"]
    assert page.locator(".terms dt").all_text_contents().count("allowance") == 1


def test_a_printout_has_every_finding_whole_with_its_blamed_line_and_the_source_column(opened, training):
    page = opened(training, viewport={"width": 700, "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    blamed = page.locator("#finding-5 code.blamed")
    expect(blamed).to_be_visible()
    expect(blamed).to_have_css("print-color-adjust", "exact")
    expect(blamed).to_have_css("font-weight", "600")  # For a printer that has no colours.
    expect(page.locator("#tree .row", has_text="finding 2").locator(".place")).to_have_text(
        "modeling_gpt2.py:27"
    )
    assert page.locator("#tree .row > span").evaluate_all(CUT_OFF) == []
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    page.emulate_media(media="screen")
    expect(blamed).to_be_hidden()


@pytest.mark.slow
def test_a_long_printout_keeps_the_records_at_fault(opened, report_of, finding):
    page = opened(report_of(finding(), fine=1000), "#search=forward")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("#tree .row:not([aria-expanded]) .name").all_inner_texts() == ["gelu.1.forward"]
    assert page.text_content("#unprinted").startswith("1,000 more lines")


def test_on_a_phone_nothing_is_cut_off_and_a_tap_picks_the_record_under_it(opened, training, point_of):
    page = opened(training, **PHONE)
    for order, name in ((30, "layer_norm.1.backward, step 1"), (1, "to.0.forward, step 0")):
        page.locator("#plot").evaluate("plot => plot.scrollIntoView({block: 'end'})")
        page.tap("#plot", position=point_of(page, order))
        assert page.inner_text("#selection b") == name
        expect(page.locator("[aria-selected=true]")).to_be_in_viewport()
        assert page.locator("#tree :is(.name, .step, .score)").evaluate_all(CUT_OFF) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.slow
def test_each_rank_has_its_own_rows_and_only_those_at_fault_lead_to_the_finding(opened, finding):
    def outcome(number_at_fault=None):
        verdicts = [
            Verdict(f"gelu.{n}.forward", "gelu", "forward", 0, "blocks.1", "model.py", 27, 0.1)
            for n in (0, 1)
        ]
        found = [] if number_at_fault is None else [finding(record=f"gelu.{number_at_fault}.forward")]
        return Outcome(found, verdicts)

    page = opened(Report(merged({0: outcome(), 1: outcome(1), 2: outcome(0)})), "#search=finding+1")
    rows = page.locator("#tree .row:not([aria-expanded])")
    assert rows.locator(":is(.name, .rank)").all_inner_texts() == [
        "gelu.1.forward",
        "1",
        "gelu.0.forward",
        "2",
    ]
    page.fill("#search", "rank 0")
    assert page.inner_text("#legend") == "fine: 2"


@pytest.mark.slow
def test_a_comparison_marks_its_estimates_and_leads_from_where_it_differs_to_the_finding(opened):
    def traced(detour, **options):
        with capture(**options) as trace:
            x = wrap_primitive(np.cos)(np.linspace(0, 9, 500))
            wrap_primitive(np.sin)(wrap_primitive(lambda x: 1.37 * x, "scale")(x) if detour else x)
        return trace

    page = opened(compare(traced(False), traced(True)), "#search=begins")
    row = page.locator("#tree .row", has_text="sin.0.forward")
    assert row.locator(".score").inner_text() == "≈0.2"
    assert [text[0] for text in row.locator(".figure").all_inner_texts()] == ["≈", "≥", "≥"]
    assert row.locator("a").get_attribute("href") == "#finding-1"
    assert "differs by about 30% " in page.inner_text("#finding-1 .message")
    expect(page.get_by_text("≈ marks an estimate")).to_be_visible()

    page = opened(compare(traced(False, tensors=True), traced(True, tensors=True)), "#search=begins")
    assert "≈" not in page.inner_text("main")
    assert "differs by 27% " in page.inner_text("#finding-1 .message")
