"""The search, the plot and the module tree of the HTML report, in real Chromium."""

import re

import pytest
import torch

from opscope.client import audit, compare
from opscope.hooks import capture

expect = pytest.importorskip("playwright.sync_api").expect

PIXELS_IN_COLOUR = """name => {
    const canvas = document.getElementById("plot");
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    const wanted = parseInt(getComputedStyle(document.body).getPropertyValue(name).slice(1), 16);
    let found = 0;
    for (let n = 0; n < pixels.length; n += 4)
        found += (pixels[n] << 16 | pixels[n + 1] << 8 | pixels[n + 2]) == wanted;
    return found;
}"""
TEXT_ON_THE_PLOT = """() => {
    const written = [], pen = CanvasRenderingContext2D.prototype, {fillText} = pen;
    pen.fillText = (text, x) => written.push([text, x]);
    explorer.plot.zoom(...explorer.plot.range);
    pen.fillText = fillText;
    return Object.fromEntries(written);
}"""
SELECTED = "#selection b"


def picture(page):
    return page.evaluate("document.getElementById('plot').toDataURL()")


def after(page, *keys):
    """What is selected after each key."""
    return [page.keyboard.press(key) or page.inner_text(SELECTED) for key in keys]


def contrast(*colours):
    """As the Web Content Accessibility Guidelines define it."""

    def luminance(colour):
        red, green, blue = (((int(n) / 255 + 0.055) / 1.055) ** 2.4 for n in re.findall(r"\d+", colour))
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_the_search_finds_what_its_words_name_and_no_more(opened, training):
    expected = {
        "transformer.h.1": 6,  # Not layers 10 and 11.
        "transformer.h.1*": 18,
        "h.[1-3].norm": 9,
        "layer_norm": 36,  # Not the unchecked records, whose remark mentions it.
        "needs": 3,  # A remark counts if nothing else matches.
        "step 1": 26,  # Not step 12345.
        "step 0,1 gelu": 24,
        "LayerNorm": 36,
        "block": 72,  # The class of a module further out.
        "wrong": 4,
        "unchecked": 3,
        "not checked": 3,
        "*.backward": 36,
        "gelu.1.*": 3,
        "gelu,fused h.2": 3,
        "modeling_gpt2.py:27": 72,
        "finding 2": 1,
        "no such ( thing \\": 0,
    }
    page = opened(training)
    found = {query: page.fill("#search", query) or page.inner_text("#matches") for query in expected}
    assert found == {query: f"{number} of 78 records" for query, number in expected.items()}


@pytest.mark.slow
def test_the_search_knows_the_class_of_a_module_that_only_calls_others(opened):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU()), torch.nn.Tanh())
    x = torch.ones(4)
    with audit() as report:
        model(x)
    with capture() as trace:
        model(x)
    for each in (report, compare(trace, trace)):
        assert opened(each, "#search=Sequential").inner_text("#matches") == "2 of 3 records"


def test_the_legend_follows_the_search_and_back_restores_both(opened, training):
    page = opened(training)
    assert page.locator("#legend span").all_inner_texts() == ["fine: 70", "not checked: 3", "finding: 5"]
    assert page.inner_text("#tree .remark") == "78 records, 5 at fault, 3 not checked"
    page.fill("#search", "transformer.h.1")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#matches")).to_have_text("6 of 78 records")
    assert page.input_value("#search") == "transformer.h.1"
    assert page.locator("#legend span").all_inner_texts() == ["fine: 5", "finding: 1"]


def test_choosing_a_module_marks_its_records_on_the_plot(opened, training, point_of):
    page = opened(training)
    page.click("#tree >> text='10'")
    colour_at = (
        "({x}) => String(document.getElementById('plot').getContext('2d').getImageData(x, 45, 1, 1).data)"
    )
    marked = [
        order for order in range(78) if page.evaluate(colour_at, point_of(page, order)) != "255,255,255,255"
    ]
    assert marked == [22, 23, 48, 49, 74, 75]


@pytest.mark.slow
def test_the_keys_reach_the_plot_and_move_along_it(opened, training):
    page = opened(training)
    page.focus("#search")
    page.keyboard.press("Tab")
    expect(page.locator("#plot")).to_be_focused()
    expect(page.locator("#plot-keys")).to_be_visible()
    assert after(page, "ArrowRight", "n", "n", "ArrowLeft", "End") == [
        "fused.0.forward, step 0",
        "to.0.forward, step 0",
        "layer_norm.1.backward, step 1",
        "gelu.0.forward, step 1",
        "gelu.11.forward, step 12345",
    ]
    page.keyboard.press("+")
    assert page.evaluate("explorer.plot.range") == [38, 77]
    page.keyboard.press("Enter")
    expect(page.locator("#tree")).to_be_focused()


def test_focus_follows_a_finding_into_the_tree_whose_keys_lead_back(opened, training):
    page = opened(training)
    page.press("#finding-2 >> text=Show among the records", "Enter")
    expect(page.locator("#tree")).to_be_focused()
    assert after(page, "ArrowLeft", "ArrowLeft") == ["norm (LayerNorm)"] * 2
    expect(page.locator("[aria-selected=true]")).to_have_attribute("aria-expanded", "false")
    assert after(page, "ArrowRight", "ArrowRight", "ArrowDown")[2] == "layer_norm.1.backward, step 1"
    page.keyboard.press("Enter")
    expect(page.locator("#finding-2 summary")).to_be_focused()
    page.focus("#tree")
    assert after(page, "Home", "End") == ["(all)", "fused.0.forward, step 12345"]


@pytest.mark.slow
def test_a_row_leads_back_to_its_finding_and_back_returns_to_the_row(opened, training):
    page = opened(training, "#search=finding+4")
    page.click("#tree >> text=wrong: finding 4")
    expect(page.locator("#finding-4 .message")).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#tree >> text=wrong: finding 4")).to_be_in_viewport()


@pytest.mark.slow
def test_choosing_a_record_moves_a_zoomed_plot_and_keeps_it_and_the_parents_in_view(opened, training):
    page = opened(training, "#zoom=0-9", viewport={"width": 1280, "height": 640})
    page.click("#finding-3 >> text=Show among the records")
    first, last = page.evaluate("explorer.plot.range")
    assert first <= 61 <= last == first + 9
    for part in ("#plot", "#selection", "[aria-selected=true]"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.95)
    assert page.locator("#selection .path a").all_inner_texts()[1:] == ["transformer", "h", "3 (Block)"]


@pytest.mark.slow
def test_the_address_brings_back_the_search_the_selection_and_the_zoom(opened, training):
    page = opened(training)
    page.fill("#search", "gelu step 1")
    page.focus("#plot")
    assert after(page, "ArrowRight", "+")[1] == "gelu.0.forward, step 1"
    again = opened(training, "#" + page.url.partition("#")[2])
    assert again.inner_text(SELECTED) == "gelu.0.forward, step 1"
    assert again.inner_text("#matches") == "12 of 78 records"
    assert picture(again) == picture(page)


@pytest.mark.slow
def test_steps_are_marked_on_the_plot_and_whole_in_the_rows(opened, training, point_of):
    page = opened(training, "#search=step+12345")
    written = page.evaluate(TEXT_ON_THE_PLOT)
    for step, first in ((0, 0), (1, 26), (12345, 52)):
        assert written[f"step {step}"] == pytest.approx(point_of(page, first)["x"], abs=10)
    step = page.locator("#tree .step", has_text="12345").first
    assert step.evaluate("cell => cell.scrollWidth <= cell.clientWidth")


@pytest.mark.slow
def test_a_lossy_finding_is_plotted_at_the_score_that_its_row_gives(opened, training):
    page = opened(training)
    at_its_score = "({x: explorer.plot.scales.x(1), y: explorer.plot.scales.heightOf(Math.log10(0.98))})"
    page.click("#plot", position=page.evaluate(at_its_score))
    row = page.locator("[aria-selected=true]")
    assert row.locator(".score").inner_text() == "0.98"
    assert row.locator(".remark").inner_text() == "lossy: finding 1, the kernel is correct"


@pytest.mark.slow
def test_an_unchecked_row_is_legible_and_gives_the_reason_of_its_own_step(opened, training):
    page = opened(training, "#search=unchecked")
    remarks = page.locator("[data-state=unchecked] .remark")
    assert [text.rpartition(" ")[2] for text in remarks.all_inner_texts()] == ["0", "1", "12345"]
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ink = remarks.first.evaluate("cell => getComputedStyle(cell).color")
        paper = page.evaluate("getComputedStyle(document.getElementById('explorer')).backgroundColor")
        assert contrast(ink, paper) >= 4.5


def test_50000_records_can_be_searched_browsed_and_zoomed(opened, report_of, finding):
    page = opened(report_of(finding(), fine=50_000))
    assert page.evaluate("document.querySelectorAll('*').length") < 500
    everything = page.evaluate(PIXELS_IN_COLOUR, "--fine")

    page.fill("#search", "ADD.49999. blocks.499")
    assert page.inner_text("#matches") == "1 of 50,001 records"
    assert page.locator("#tree .name").all_inner_texts() == ["(all)", "blocks", "499", "add.49999.forward"]
    assert 0 < page.evaluate(PIXELS_IN_COLOUR, "--fine") < everything / 100
    page.click("#tree >> text='499'")
    assert page.locator("#tree .row").count() == 3

    page.fill("#search", "add")
    page.evaluate("document.getElementById('tree').scrollTop = 1e9")
    expect(page.locator("#tree .name").last).to_have_text("add.49999.forward")

    page.locator("#plot").scroll_into_view_if_needed()
    box = page.locator("#plot").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 307, box["y"] + 100)
    page.mouse.up()
    assert page.evaluate("explorer.plot.range[1] - explorer.plot.range[0]") < 500
    page.click("text=Show all")
    assert page.evaluate("explorer.plot.range") == [0, 50_000]


def test_a_point_of_the_plot_names_and_selects_its_record(opened, report_of, finding, point_of):
    page = opened(report_of(finding()))
    point = point_of(page, 3)
    page.hover("#plot", position=point)
    assert "gelu.1.forward" in page.inner_text("#tip")
    page.click("#plot", position=point)
    assert "gelu.1.forward" in page.inner_text("[aria-selected=true]")
