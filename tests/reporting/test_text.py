"""The terminal's text and the files under metrics/."""

import json
import re

import pytest

from calitune.evaluation import metrics
from calitune.evaluation.intervals import Mean
from calitune.evaluation.stored import Evaluation
from calitune.reporting import metric_files
from calitune.reporting.page import render
from calitune.reporting.terminal import closing_text, details_text, model_text
from tests.evaluation.simulated import evaluated, several_labels, softmax_model, two_classes
from tests.reporting.conftest import HOSTILE, simulated_run

RELEASED = ["accuracy", "nll_before", "nll_after", "ece_before", "ece_after"]
HEADLINE = [*RELEASED, "auroc", "balanced_accuracy"]


def test_the_summary_is_short(two):
    summary = metric_files.summary(two.evaluation)
    shipped = summary.pop("shipped")
    assert list(shipped["val"]) == [
        "accuracy",
        "nll_after",
        "referred",
        "accuracy_decided",
        "missed",
    ]
    assert shipped["test"]["nll_after"] == summary["probe"]["test"]["nll_after"]
    assert summary.pop("model") is None and shipped["test"]["missed"] == pytest.approx(
        two.evaluation.shipped.missed, abs=1e-5
    )
    assert summary.pop("bundled") == "probe" and list(summary) == ["probe", "finetune"]
    assert summary["finetune"].pop("verdict") == "worse"
    for figures in summary.values():
        assert list(figures) == ["temperature", "val", "test", "calibration_verdict"]
        assert list(figures["val"]) == list(figures["test"]) == HEADLINE
    # Unit normals 2 apart give an accuracy of Φ(1) and an AUROC of Φ(√2).
    assert summary["probe"]["test"]["accuracy"] == pytest.approx(0.841, abs=0.04)
    assert summary["probe"]["test"]["auroc"] == pytest.approx(0.921, abs=0.03)
    assert summary["probe"]["temperature"] == pytest.approx(2, rel=0.2)


def test_a_multi_label_run_is_summed_up_by_mean_average_precision(several):
    summary = metric_files.summary(several.evaluation)
    assert list(summary["probe"]["val"]) == [*HEADLINE, "mean_average_precision"]
    old, new = (
        summary[regime]["test"]["mean_average_precision"] for regime in ("probe", "finetune")
    )
    assert (summary["finetune"]["verdict"], summary["bundled"]) == ("better", "finetune")
    printed = details_text(several.evaluation, several.findings)
    assert f"mean average precision went from {old:.1%} to {new:.1%}" in printed
    assert "Prediction sets and their coverage do not apply" in printed


def test_a_fine_tune_below_the_probe_is_said_plainly(two):
    printed = details_text(two.evaluation, two.findings)
    assert "The fine-tune is below the probe." in printed
    assert "The probe is in use, since validation shows the fine-tune to be worse." in printed
    assert re.search(f"- duplicates: .*{re.escape(HOSTILE)} = copy.png", printed)
    assert "below_probe (fine-tune)" in printed


def test_the_probe_alone_is_not_compared_with_itself(alone):
    printed = details_text(alone.evaluation, alone.findings)
    assert "The bundle holds the probe. Nothing was fine-tuned." in printed
    assert printed.lower().count("fine-tun") == 1


def test_the_details_are_small_private_and_can_be_read_back(alone, tmp_path):
    details = metric_files.details_json(alone.evaluation)
    assert len(details) < 70_000 and details.count("\n") < 900 and "private" not in details
    (tmp_path / "details.json").write_text(details)
    assert metric_files.details_json(Evaluation.load(tmp_path / "details.json")) == details


def test_the_plot_files_for_dvc_have_their_columns(two, alone):
    header = "epoch,train_loss,train_accuracy,val_loss,val_accuracy\n"
    assert metric_files.training_csv(two.history).startswith(header + "1,2.0,0.6,1.5,0.65\n")
    assert metric_files.training_csv(alone.history) == header
    lines = metric_files.reliability_csv(two.evaluation).splitlines()
    assert lines[0] == "confidence,accuracy,rows"
    assert sum(int(line.split(",")[2]) for line in lines[1:]) == 400


@pytest.mark.parametrize("model", [two_classes, softmax_model, several_labels])
@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.parametrize("held_out", [False, True])
def test_one_model_s_text_has_the_figures_of_its_json(model, rows, held_out):
    evaluation, _ = evaluated(
        model(0, rows, scale=2), model(1, rows, scale=2) if held_out else None
    )
    printed, figures = (
        model_text(evaluation, []),
        json.loads(metric_files.model_json(evaluation, [])),
    )
    assert f"Temperature: {figures['temperature']:.3f}" in printed
    judged = figures["test" if held_out else "val"]
    assert f"{judged['nll_before']:.3f} -> {judged['nll_after']:.3f}" in printed
    assert ("Add --test" in printed) != held_out


@pytest.mark.parametrize(("model", "classes"), [(two_classes, "ab"), (several_labels, "abcde")])
def test_a_new_metric_is_one_entry(model, classes, monkeypatch, tmp_path):
    def confidence(results):
        return results.average(lambda each: Mean(each.confidence, (0.0, 1.0)))

    added = metrics.Metric("sureness", "Mean confidence", "percent", confidence, paired=True)
    monkeypatch.setattr(metrics, "METRICS", (*metrics.METRICS, added))
    run = simulated_run(model, list(classes), (0, None))
    (tmp_path / "details.json").write_text(metric_files.details_json(run.evaluation))
    test = Evaluation.load(tmp_path / "details.json").regimes["probe"].test
    low, high = test.intervals["sureness_after"]
    assert low < test.sureness_after < high < test.sureness_before  # the logits were doubled
    row = f"Mean confidence +{test.sureness_before:.1%} -> {test.sureness_after:.1%}"
    assert re.search(row, details_text(run.evaluation, []) + closing_text(run.evaluation, []))
    assert "Mean confidence" in render(run)
