"""The stages calibrate, evaluate and report, and the report in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from calitune.core import paths
from calitune.core.files import read_json
from calitune.records.findings import Finding
from calitune.reporting.results import HEADLINE, merged

HOSTILE = "<script>alert(1)</script>[/red]$\\frac$=1+1"


@pytest.fixture(scope="module")
def two(evaluated):
    """A fine-tune that failed, with awkward names."""
    return evaluated(["گربه", HOSTILE], skill=(3, 1), note=HOSTILE)


@pytest.fixture(scope="module")
def hundred(evaluated):
    return evaluated([f"a_long_class_name_without_spaces_{k}" for k in range(100)], epochs=0)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("no Chromium on PATH; on Debian, run `apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def test_the_summary_is_short(two):
    summary = read_json(two[0] / paths.SUMMARY)
    assert list(summary) == ["probe", "finetune"]
    assert summary["finetune"].pop("verdict") == "worse"
    for figures in summary.values():
        assert list(figures) == ["temperature", "val", "test", "calibration_verdict"]
        assert tuple(figures["val"]) == tuple(figures["test"]) == HEADLINE
    # A lead of 3 between two unit normals gives Φ(3/√2) and a temperature of 1/3.
    assert summary["probe"]["test"]["accuracy"] == pytest.approx(0.983, abs=0.02)
    assert summary["probe"]["temperature"] == pytest.approx(1 / 3, rel=0.3)


def test_a_fine_tune_below_the_probe_is_said_plainly(two):
    folder, printed = two
    assert "The fine-tune is below the probe." in printed
    assert f"duplicates: {HOSTILE}" in printed
    codes = [finding["code"] for finding in read_json(folder / paths.FINDINGS)]
    assert codes[0] == "duplicates" and "below_probe" in codes


def test_a_finding_is_listed_once():
    earlier = [{"code": "below_probe", "regime": "finetune", "message": "first"}]
    new = [Finding("below_probe", "finetune", "again"), *[Finding("small", None, "second")] * 2]
    assert [finding["message"] for finding in merged(earlier, new)] == ["first", "second"]


def test_files_for_git_are_small_private_and_repeatable(evaluated, hundred):
    folder, _ = hundred
    details = (folder / paths.DETAILS).read_text()
    assert len(details) < 60_000 and details.count("\n") < 600 and "private" not in details
    again, _ = evaluated(read_json(folder / paths.CENSUS)["classes"], epochs=0, report=False)
    for path in (paths.SUMMARY, paths.DETAILS, paths.FINDINGS, paths.RELIABILITY_PLOT):
        assert (folder / path).read_bytes() == (again / path).read_bytes()


def test_plots_for_dvc(two, hundred):
    header = "epoch,train_loss,train_accuracy,val_loss,val_accuracy\n"
    assert (two[0] / paths.TRAINING_PLOT).read_text().startswith(header + "1,2.0,0.6,1.5,0.65\n")
    assert (hundred[0] / paths.TRAINING_PLOT).read_text() == header
    assert (two[0] / paths.RELIABILITY_PLOT).read_text().startswith("confidence,accuracy,rows\n")


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("project", ["two", "hundred"])
def test_the_report_works_offline_and_fits_the_screen(request, browser, project, width):
    folder, _ = request.getfixturevalue(project)
    address = (folder / paths.REPORT).as_uri()
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    loaded, errors = [], []
    page.on("request", lambda fetched: loaded.append(fetched.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(address)

    assert page.locator("h2").all_inner_texts()[:3] == ["Verdicts", "Findings", "Comparison"]
    probe_mistake = page.locator("details .mistakes img").first
    assert not probe_mistake.is_visible()
    page.get_by_text("The probe's errors").click()
    assert probe_mistake.is_visible()

    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert [url for url in loaded if not url.startswith("data:")] == [address]
    assert errors == []

    text = page.inner_text("main")
    finetune = read_json(folder / paths.DETAILS)["regimes"]["finetune"]["test"]
    assert f"{100 * finetune['accuracy']:.1f}%" in text
    assert f"private-test-{finetune['mistakes']['row'][0]}.png" in text
    assert all(name in text for name in read_json(folder / paths.CENSUS)["classes"])
    assert page.locator("script").count() == 0
    page.close()
