"""The HTML report, in real Chromium."""

import shutil

import pytest

from opscope.hooks.auditing.results import Unchecked

playwright = pytest.importorskip("playwright.sync_api")

PIXELS_IN_COLOUR = """name => {
    const canvas = document.getElementById("plot");
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    const wanted = parseInt(getComputedStyle(document.body).getPropertyValue(name).slice(1), 16);
    let found = 0;
    for (let n = 0; n < pixels.length; n += 4)
        found += (pixels[n] << 16 | pixels[n + 1] << 8 | pixels[n + 2]) == wanted;
    return found;
}"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report, and fails the test if the page logs an error or asks for another file."""
    page, trouble = browser.new_page(offline=True), []
    path = tmp_path / "report.html"
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "warning" or trouble.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def open_report(report, *, in_notebook=False):
        if in_notebook:
            path.write_text(report._repr_html_(), encoding="utf-8")
        else:
            report.save_html(path)
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert not trouble


def test_a_finding_shows_its_source_and_leads_to_its_record(opened, report_of, finding):
    page = opened(report_of(finding(), fine=300, unchecked=[Unchecked("rand.0.forward", "rand", "random")]))
    assert page.inner_text("h1") == "1 finding; 301 of 302 records checked on cpu:0"
    assert page.inner_text("code.blamed") == "    return F.gelu(x)"
    assert page.inner_text("header .aside") == "Nothing to judge: random (1)"
    page.click("text=Show among the records")
    playwright.expect(page.locator("[aria-selected=true]")).to_contain_text("gelu.1.forward")
    playwright.expect(page.locator("[aria-selected=true]")).to_be_in_viewport()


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
    playwright.expect(page.locator("#tree .name").last).to_have_text("add.49999.forward")

    page.locator("#plot").scroll_into_view_if_needed()
    box = page.locator("#plot").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 307, box["y"] + 100)
    page.mouse.up()
    assert page.evaluate("explorer.plot.range[1] - explorer.plot.range[0]") < 500
    page.click("text=Show all")
    assert page.evaluate("explorer.plot.range") == [0, 50_000]


def test_a_point_of_the_plot_names_and_selects_its_record(opened, report_of, finding):
    page = opened(report_of(finding()))
    point = page.evaluate("({x: explorer.plot.scales.x(3), y: explorer.plot.scales.y({score: 50})})")
    page.hover("#plot", position=point)
    assert "gelu.1.forward" in page.inner_text("#tip")
    page.click("#plot", position=point)
    assert "gelu.1.forward" in page.inner_text("[aria-selected=true]")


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


def test_a_notebook_gets_the_working_page_in_a_frame(opened, report_of, finding):
    frame = opened(report_of(finding()), in_notebook=True).frame_locator("iframe")
    playwright.expect(frame.locator("#matches")).to_have_text("4 records")
