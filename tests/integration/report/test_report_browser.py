"""The report in headless Chromium."""

import json
import shutil
from dataclasses import replace

import pytest
from report_helpers import FAILING_METHOD, FEATURE_NAMES

import xaudit


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    browser_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (browser_path and driver_path):
        pytest.skip("chromium and chromedriver aren't on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for flag in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        driver.implicitly_wait(10)
        yield driver


@pytest.fixture
def open_report(browser, tmp_path):
    """Open a result's page; on teardown, assert no console output and no network request."""
    path = tmp_path / "report.html"

    def open_report(result, width=1280, **options):
        options = options or {"rows": True}
        result.to_html(path, **options)
        viewport = {"width": width, "height": 720, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", viewport)
        browser.get(path.as_uri())
        browser.find_element("css selector", "#panels .card" if options.get("rows") else "main")
        return lambda selector: browser.find_element("css selector", selector)

    browser.get("about:blank")
    browser.get_log("performance")
    yield open_report
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requested_urls = {
        event["params"]["request"]["url"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in requested_urls if not url.startswith("data:")} == {path.as_uri()}


def test_row_picker_shows_values_of_selected_row(table_audit, open_report):
    find_element = open_report(table_audit)
    shap = table_audit.explanations["shap"]
    row_labels = table_audit.rows.row.tolist()

    def assert_row_displayed(row_index):
        assert find_element("#row-note").text.startswith(f"Row {row_labels[row_index]}.")
        lines = find_element("#panels .bars").text.splitlines()
        actual = {
            label.rpartition(" = ")[0]: float(value)
            for label, value in zip(lines[::2], lines[1::2], strict=True)
        }
        expected = dict(zip(FEATURE_NAMES, shap.values[row_index], strict=True))
        assert actual == pytest.approx(expected, rel=0.006)

    assert_row_displayed(0)
    find_element("#next").click()
    assert_row_displayed(1)
    find_element("#row").clear()
    find_element("#row").send_keys(str(row_labels[30]))
    assert_row_displayed(30)
    assert table_audit.explanations["counterfactual"].changes[30][0] in find_element("#panels").text
    find_element("#worst option:nth-child(2)").click()
    assert_row_displayed(row_labels.index(table_audit.worst_rows.row[0]))
    find_element("#row").send_keys("999")
    assert "isn't in this report" in find_element("#row-note").text


@pytest.mark.parametrize("width", [1280, 360])
def test_report_fits_viewport_and_escapes_user_text(table_audit, open_report, browser, width):
    find_element = open_report(table_audit, width)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    grid = find_element(".verdict-grid").rect
    assert grid["y"] < 720
    if width > 1000:
        assert grid["y"] + grid["height"] < 720
    page_text = find_element("body").text
    for text in [*FEATURE_NAMES, FAILING_METHOD, "<a>", "=b", "<u>up</u>"]:
        assert text in page_text


@pytest.mark.parametrize("width", [1280, 360])
def test_default_report_shows_facts_drivers_and_evidence(table_audit, open_report, browser, width):
    find_element = open_report(table_audit, width, rows=False)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script("return document.scripts.length") == 0
    facts = find_element(".facts")
    assert facts.rect["y"] + facts.rect["height"] < 360
    for text in ("LogisticRegression", "<u>up</u>", "log-odds", table_audit.metadata["date"]):
        assert text in facts.text

    def get_rects(selector):
        return [element.rect for element in browser.find_elements("css selector", selector)]

    magnitudes = sorted(abs(table_audit.explanations["shap"].values).sum(axis=0), reverse=True)
    widths = [rect["width"] for rect in get_rects("#drivers .bar")]
    expected_widths = [widths[0] * magnitude / magnitudes[0] for magnitude in magnitudes]
    assert widths == pytest.approx(expected_widths, abs=2)

    passing, failing = "#features .card:first-child", "#features .card:last-child"
    threshold_x = find_element(f"{passing} .threshold").rect["x"]
    assert all(rect["x"] > threshold_x for rect in get_rects(f"{passing} .mean")[:3])
    assert (
        find_element(f"{failing} .mean").rect["x"] < find_element(f"{failing} .threshold").rect["x"]
    )

    passing, failing = "#row-evidence .card:first-child", "#row-evidence .card:last-child"
    assert not any(rect["height"] for rect in get_rects(f"{passing} .over"))
    bars = get_rects(f"{failing} .over")
    assert any(rect["height"] for rect in bars)
    assert bars[0]["x"] == pytest.approx(find_element(f"{failing} .threshold").rect["x"], abs=2)


def test_report_fits_printed_page(table_audit, open_report, browser):
    page_width = 688  # A4 in CSS pixels, without the margins
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    try:
        open_report(table_audit, page_width, rows=False)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= page_width
    finally:
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})


def test_row_picker_renders_images_series_and_text(audits_by_kind, open_report):
    assert open_report(audits_by_kind["image"])("#panels img").get_property("naturalWidth") == 256
    assert open_report(audits_by_kind["series"])("#panels svg polyline").rect["width"] > 200
    find_element = open_report(audits_by_kind["text"])
    first_text = audits_by_kind["text"].explanations["shap"].data[0]
    assert find_element(".highlighted-text").text == first_text
    find_element("#row").send_keys("2")
    assert find_element(".highlighted-text").text == "so so"


def test_heat_map_has_color_bar_with_its_own_scale(audits_by_kind, open_report):
    result = audits_by_kind["image"]
    find_element = open_report(result)
    color_bar = find_element("#panels .color-bar")
    limit = abs(result.explanations["shap"].heat[0]).max()
    assert list(map(float, color_bar.text.split())) == pytest.approx([-limit, 0, limit], rel=0.01)
    assert color_bar.rect["width"] == pytest.approx(find_element("#panels img").rect["width"])
    assert "linear-gradient" in color_bar.value_of_css_property("background-image")
    # Browsers omit backgrounds in print by default.
    assert color_bar.value_of_css_property("print-color-adjust") == "exact"


@pytest.mark.parametrize("width", [1280, 360])
def test_drift_page_shows_failure_and_reversal_first(table_audit, open_report, browser, width):
    shap = table_audit.explanations["shap"]
    reversed_shap = replace(shap, values=shap.values * [1, -1, 1, 1, 1])
    new = replace(table_audit, explanations={**table_audit.explanations, "shap": reversed_shap})
    find_element = open_report(xaudit.compare_audits(table_audit, new), width, fail_on=["any"])
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert "The drift gate failed" in find_element(".notice").text
    assert find_element("#effects tbody th").text == FEATURE_NAMES[1]
    badge = find_element("#effects .badge")
    assert badge.text.endswith("reversed")
    assert badge.rect["x"] + badge.rect["width"] <= width
    assert badge.rect["y"] < 720
    magnitudes = abs(shap.values).sum(axis=0)
    assert find_element("#effects i.old").rect["width"] > 10
    assert f"{magnitudes[1] / magnitudes.sum():.0%}" in find_element("#effects .share").text
