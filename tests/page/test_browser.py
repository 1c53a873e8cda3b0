"""The page as a browser shows it."""

import math
import os
import shutil

import numpy as np
import pytest

from refkern.page import write_page
from tests.page.browser import Browser
from tests.page.reports import SampleReport, make_finding, make_report_of_wrong_ops, make_row

INDICES = "td:first-child", "Number(e.textContent)"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. No page may make a request, break its own policy or raise an error."""
    path = tmp_path / "report.html"

    def show(report, **window):
        write_page(report, path)
        browser.open(path, **window)

    yield show
    urls = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {url for url in urls if not url.startswith("data:image/")} == {path.as_uri()}
    assert browser.seen("Log.entryAdded") + browser.seen("Runtime.exceptionThrown") == []


def test_the_table_sorts_and_filters_by_keyboard(browser, show):
    values = [
        ("Conv", 9),
        ("Add", math.nan),
        ("Conv", None),
        ("Mul", 1e5),
        ("Conv", 0),
        ("Add", math.inf),
        ("Conv", 10),
    ]
    show(SampleReport([], [make_row(i, op, f"block{i % 3}", magnitude=size) for i, (op, size) in enumerate(values)]))
    browser.press("Tab", "Tab", "Tab")  # Past the two links, to the filter.
    browser.press("Tab", "Tab", "Enter")
    assert browser.each(*INDICES) == [1, 5, 0, 2, 4, 6, 3]
    browser.press("Tab", "Enter")
    assert browser.each(*INDICES) == [1, 5, 3, 6, 0, 4, 2]
    browser.press("Enter")
    assert browser.each(*INDICES) == [4, 0, 6, 3, 5, 1, 2]
    assert browser.each("[aria-sort=ascending]") == ["Magnitude"]
    browser.each("input", "e.focus()")
    browser.press(*"CONV")
    assert browser.each(*INDICES) == [4, 0, 6, 2]
    browser.press(*" block0")
    assert (browser.each(*INDICES), browser.each("output")) == ([0, 6], ["2 of 7 match"])


def test_names_stay_text(browser, show):
    name = """</title></script></svg><b id="made">&lt;'{{ 6*7 }}<!--"""
    op = make_row(0, "<i id=made>", name, verdict="wrong", error_ratio=3, magnitude=1, reason=name)
    show(SampleReport([make_finding(op, f"{name}\n{name}")], [op], name))
    assert browser.each("#made") == []
    assert browser.each("h1, .lines, pre, td.long") == [name] * 5
    assert browser.each("circle title") == ["op 0 <i id=made>: 3", "op 0 <i id=made>: 1"]


def test_a_heat_map_is_red_just_where_elements_are_wrong(browser, show):
    mask = np.array([[0, 0, 1], [1, 0, 1]], bool)
    show(SampleReport([make_finding(make_row(0), mask=mask)], []))
    drawn = browser.evaluate("""{
        const canvas = new OffscreenCanvas(3, 2).getContext("2d");
        canvas.imageSmoothingEnabled = false;
        canvas.drawImage(document.querySelector("img"), 0, 0);
        [...canvas.getImageData(0, 0, 3, 2).data];
    }""")
    np.testing.assert_array_equal(np.reshape(drawn, (2, 3, 4))[..., 3] > 0, mask)


def test_every_one_of_2000_ops_can_be_reached_in_a_narrow_window(browser, show):
    show(make_report_of_wrong_ops("layer/" * 500), width=360)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    assert browser.each(*INDICES) == list(range(200))
    browser.each("a[href='#finding-7']", "e.click()")
    assert browser.each("#finding-7, #finding-8", "e.open") == [True, False]
    browser.each("input", "e.focus()")
    browser.press(*"layer/1999")
    assert browser.each(*INDICES) == [1999]
    browser.each("#errors [data-row='700']", "e.dispatchEvent(new MouseEvent('click', {bubbles: true}))")
    assert browser.evaluate("document.activeElement.cells[0].textContent") == "700"
    browser.each("#more", "e.click()")
    assert browser.each(*INDICES) == list(range(2000))


def test_repeated_findings_are_grouped_and_do_not_hide_a_different_one(browser, show):
    ops = [make_row(index, op) for index, op in enumerate(["Conv"] * 5 + ["Add", "Conv"])]
    show(SampleReport([make_finding(op) for op in ops], ops))
    visible = ".finding", "e.checkVisibility() && e.id"
    assert list(filter(None, browser.each(*visible))) == ["finding-0", "finding-5"]
    assert browser.each(".group > summary") == ["5 more findings of the kind wrong-op at Conv ops"]
    browser.each("a[href='#finding-6']", "e.click()")
    assert all(browser.each(*visible))


@pytest.mark.parametrize(("scheme", "light"), [("light", True), ("dark", False)])
def test_colors_follow_the_system(browser, show, scheme, light):
    show(SampleReport([], []), scheme=scheme)
    paper, ink = (
        browser.each("body", f"+getComputedStyle(e).{c}.match(/\\d+/)")[0] for c in ("backgroundColor", "color")
    )
    assert (paper > 200, ink > 200) == (light, not light)
