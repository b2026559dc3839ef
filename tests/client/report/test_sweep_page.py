"""A sweep's page, in real Chromium."""

import pytest

from opscope.client.sweep.matrix import Matrix
from opscope.client.sweep.page import page as page_of
from opscope.client.sweep.plan import DTYPES
from opscope.client.sweep.support import Support

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def test_a_cell_and_its_failure_lead_to_each_other_and_fit_a_phone(opened):
    message = "forward: output 0 is outside its allowance\nerror    3 times its allowance"
    results = [Support("add", dtype, "pass") for dtype in DTYPES]
    results += [Support(f"op{n}", "float32", "wrong", message=message, case="<b>x</b>") for n in range(10)]
    page = opened(page_of(Matrix(results, complete=True), {}), viewport={"width": 390, "height": 760})
    page.click("#op-op9 a")
    expect(page.locator("#op9-float32 .facts dd")).to_have_text(["3 times its allowance", "<b>x</b>"])
    expect(page.locator("#op9-float32 .facts")).to_be_in_viewport()
    page.click("#op9-float32 >> text=Show in the matrix")
    expect(page.locator("#op-op9")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.check("#trouble")
    expect(page.locator("#op-add")).to_be_hidden()
