"""The report, in a real browser."""

from dataclasses import replace
from pathlib import Path

import pytest

from calitune.core.callers import FitCaller, advising
from calitune.core.split import Split
from calitune.reporting.answer import answer_of
from calitune.reporting.page import Contents, render
from tests.evaluation.simulated import evaluated, several_labels, two_classes
from tests.reporting.conftest import HOSTILE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory):
    """Opens a run's report, with the network off, and checks that it asks for nothing."""
    path = tmp_path_factory.mktemp("report") / "report.html"
    page = browser.new_page(offline=True)
    loaded, errors = [], []
    page.on("request", lambda fetched: loaded.append(fetched.url))
    page.on("console", lambda message: errors.append(message.text))

    def open_(run):
        path.write_text(render(run), encoding="utf-8")
        page.goto(path.as_uri())
        assert {url for url in loaded if not url.startswith("data:")} == {path.as_uri()}
        assert errors == [] and page.locator("script").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    return open_


def unfolded_text(page):
    """Also checks that the page fits a desktop and a phone."""
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page.inner_text("main")


@pytest.mark.parametrize("name", ["two", "alone", "several"])
def test_the_answer_is_on_a_phone_s_first_screen_and_the_rest_is_folded(opened, name, request):
    run = request.getfixturevalue(name)
    with advising(FitCaller("images", Path(HOSTILE.replace("/", "")), {})):
        page, answer = opened(run), answer_of(run.evaluation, run.findings)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.inner_text("h1") == HOSTILE.replace("/", "")
    box = page.get_by_role("img", name=answer.worst.sentence).bounding_box()
    assert box["y"] + box["height"] < 800
    for hundred in (answer.worst, answer.hundred):
        picture = page.get_by_role("img", name=hundred.sentence)
        assert picture.locator("i").count() == 100
        assert picture.inner_text().count("×") == hundred.wrong
        assert picture.inner_text().count("?") == hundred.referred
    assert page.locator("pre").all_inner_texts() == [step.command for step in answer.steps]
    assert page.locator("table:visible").count() == 2 and page.locator("img:visible").count() == 0


def test_two_classes_are_judged_at_the_threshold_that_ships(opened, two):
    page = opened(two)
    assert page.locator("h2").all_inner_texts()[:3] == [
        "What to do next",
        "Other targets",
        "Probe and fine-tune",
    ]
    for title in ("At the threshold in use", "Errors"):
        page.get_by_role("heading", name=title, exact=True).click()
    figures = two.evaluation.shipped.two_classes
    for title in ("Sensitivity", "Specificity", "PPV", "NPV"):
        proportion = getattr(figures, title.lower())
        row = page.locator("tr", has_text=title).filter(has_text=" of ").first.inner_text()
        assert all(f"{x:.1%}" in row for x in (proportion.value, *proportion.interval))
    for chart in ("ROC curve", "Precision and recall", "Calibration of the positive class"):
        assert page.get_by_alt_text(chart).is_visible()
    assert page.locator(".heatmap").count() == len(two.heatmaps)

    unbundled = page.locator("details.aside .pictures img").first
    assert not unbundled.is_visible()
    page.get_by_text("The fine-tune's errors").click()
    assert unbundled.is_visible()
    text = unfolded_text(page)
    assert f"private-{two.evaluation.shipped.mistakes.row[0]}.png" in text
    assert f"The positive class is {HOSTILE}." in text and "گربه" in text


def test_the_probe_alone_is_not_compared_with_itself(opened, alone):
    page = opened(alone)
    text = unfolded_text(page)
    assert "The bundle holds the probe. Nothing was fine-tuned." in text
    assert text.lower().count("fine-tun") == 1 and "Comparison" not in text
    assert all(name in text for name in alone.evaluation.classes)


def test_a_multi_label_report_has_each_label_s_scores_and_worst_errors(opened, several):
    page = opened(several)
    text, evaluation = unfolded_text(page), several.evaluation
    precision = evaluation.regimes["finetune"].test.mean_average_precision
    assert f"{precision:.1%}" in page.locator(".tiles div").first.inner_text()
    for name, label in zip(evaluation.classes, evaluation.shipped.labels, strict=True):
        row = page.locator("summary:has-text('By label') ~ div tr", has_text=name).first
        assert f"{label.scores['average_precision'].value:.1%}" in row.inner_text()
        errors = page.locator("details.label", has_text=f"{name}: misses")
        shown = [image.get_attribute("alt") for image in errors.locator("img").all()]
        assert shown == [f"private-{row}.png" for row in label.misses.row + label.false_alarms.row]
    assert "Perhaps add trees. Perhaps remove grass." in text
    assert "400 training" in text and "Confusion" not in text


def test_paper_shows_the_folded_figures_and_a_line_to_sign(opened, two):
    page = opened(two)
    parts = page.get_by_text("Reviewed by"), page.get_by_text("decision.coverage", exact=True)
    assert not any(part.is_visible() for part in parts)
    page.emulate_media(media="print")
    shown = [part.evaluate("part => part.checkVisibility()") for part in parts]
    page.emulate_media(media="screen")
    assert all(shown)


@pytest.mark.parametrize("model", [two_classes, several_labels])
def test_an_outside_model_gets_a_report_from_four_images_of_one_class(two, model):
    test = model(1, 4)
    test = replace(test, targets=0 * test.targets)
    evaluation, _ = evaluated(model(0, 300), test)
    page = render(Contents(evaluation, [], Split(two.held_out.images, test.targets, test.rows)))
    assert "judged on 4 held-out images" in page and "fewer than 10 rows" in page
    assert "None" not in page.replace("None were raised", "").split("data:image")[0]


def test_the_page_says_where_a_backbone_has_no_batchnorm(two):
    without = replace(two, diagnosis=two.diagnosis.replace(has_batchnorm=False))
    assert "no BatchNorm" in render(without) and "no BatchNorm" not in render(two)
