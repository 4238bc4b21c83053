"""`calitune calibrate`: its options, what it prints and what it refuses."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from typer import Typer
from typer.testing import CliRunner

from calitune import CalituneError, fit_temperature
from calitune.cli.calibrate import calibrate
from tests.evaluation.logit_files.samples import CLEAN, TEST, VAL, WRITTEN, as_csv, model
from tests.evaluation.simulated import softmax_model


def run(*arguments):
    app = Typer()
    app.command()(calibrate)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_calibrate_prints_the_worked_example_as_json(save):
    result = json.loads(run(save(VAL), "--test", save(TEST, "test"), "--json"))
    assert result["temperature"] == 2.165733
    assert (result["val"]["nll_before"], result["val"]["nll_after"]) == (0.652780, 0.554059)
    assert (result["test"]["nll_before"], result["test"]["nll_after"]) == (0.241359, 0.404455)
    assert {"calibration_hurt", "small_validation"} <= {f["code"] for f in result["findings"]}


def test_calibrate_prints_tables_with_and_without_held_out_data(save):
    assert "Add --test" in run(save(VAL))
    printed = run(save(VAL), "--test", save(TEST, "test"), "--target-sensitivity", 0.5)
    assert "Temperature: 2.166" in printed and "NLL went from 0.2414 to 0.4045" in printed
    assert "do not show whether calibration helped" in printed  # six rows settle nothing
    assert "target sensitivity of 50%" in printed


def test_probabilities_are_refused_unless_declared(save):
    path = save(VAL | {"logits": 1 / (1 + np.exp(-np.array(VAL["logits"])))})
    with pytest.raises(CalituneError, match="--probabilities"):
        run(path)
    assert json.loads(run(path, "--probabilities", "--json"))["temperature"] == 2.165733


def test_a_bad_option_says_what_it_accepts(save):
    with pytest.raises(CalituneError, match=r"coverage is 90.0; it accepts .* below 1"):
        run(save(VAL), "--coverage", 90)


def test_a_csv_from_predict_is_refused_and_points_to_evaluate(save):
    path = save("path,label,confidence,refer,cat,dog\na.png,cat,0.9,false,0.9,0.1\n")
    with pytest.raises(CalituneError, match="calitune evaluate"):
        run(path, "--probabilities")


def test_flags_name_the_arrays_or_columns_and_the_choice_is_said(save):
    arrays = save({"predictions": VAL["logits"], "ground_truth": VAL["labels"]})
    with pytest.raises(CalituneError, match="--logits and --labels"):
        run(arrays)
    flags = ["--logits", "predictions", "--labels", "ground_truth"]
    table = save(pd.DataFrame(dict(np.load(arrays))).assign(age=40).to_csv())
    for path in (arrays, table):
        assert json.loads(run(path, *flags, "--json"))["temperature"] == 2.165733
    assert "took cat, dog, owl for 3 classes" in run(save(CLEAN))


@pytest.mark.parametrize(
    ("classes", "kind"), [(1, "f8"), (2, "f4"), (10, "f4"), (10, "csv"), (1000, "f4"), (1000, "f8")]
)
def test_a_small_number_added_to_every_probability_is_taken_off(calitune, tmp_path, classes, kind):
    model = softmax_model(0, 300, max(classes, 2), scale=2.17)
    exact, path = softmax(model.logits, axis=1)[:, -classes:], tmp_path / "val.npz"
    if kind == "csv":
        path = path.with_suffix(".csv")
        pd.DataFrame(exact + 1e-5).assign(label=model.targets).to_csv(path, index=False)
    else:
        np.savez(path, logits=exact.astype(kind) + 1e-5, labels=model.targets)
    with pytest.raises(CalituneError, match="look like probabilities"):
        calitune("calibrate", path)
    result = calitune("calibrate", path, "--probabilities", "--json", "--resamples", 100)
    expected = fit_temperature(model.logits, model.targets).temperature
    assert json.loads(result.stdout)["temperature"] == pytest.approx(expected, rel=0.02)
    assert "1e-05 added" in result.stderr


def test_a_quantised_softmax_gets_about_its_true_temperature(save):
    true = softmax_model(0, 4000, 3, spread=1, scale=2)
    quantised = WRITTEN["uint8"](softmax(true.logits, axis=1))
    path = save({"logits": quantised, "labels": true.targets})
    result = json.loads(run(path, "--probabilities", "--json", "--resamples", 100))
    expected = fit_temperature(true.logits, true.targets).temperature
    assert result["temperature"] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("title", "flags", "own"),
    [
        ("z", [], "dog"),
        ("z", ["--positive-class", "cat"], "cat"),
        ("logit_cat", [], "cat"),
        ("Cat", ["--positive-class", "dog"], "cat"),
        (None, ["--positive-class", "cat"], "cat"),
    ],
)
def test_one_logit_goes_with_two_names(save, title, flags, own):
    def file(split, name):
        labels = np.where(split["labels"], own, "dog" if own == "cat" else "cat")
        as_table = as_csv(split["logits"], labels, [title])
        return save(as_table if title else split | {"labels": labels}, name)

    printed = run(file(VAL, "val"), "--test", file(TEST, "test"), *flags, "--resamples", 100)
    assert f"the logit of label {own}" in printed and "NLL went from 0.2414 to 0.4045" in printed


def test_validation_is_refused_as_the_held_out_file_but_rounded_scores_may_repeat(save):
    logits, labels = model()
    val = save({"logits": logits, "labels": labels})
    part = save(as_csv(logits[:99:-1], labels[:99:-1], list("abc")), "test")
    for paths in [(val, val), (val, part), (save(VAL, "small"), save(VAL, "copy"))]:
        with pytest.raises(CalituneError, match="rows of --test are validation's own"):
            run(paths[0], "--test", paths[1])
    rounded = np.rint(logits / 2)
    halves = [save({"logits": rounded[i::2], "labels": labels[i::2]}, f"h{i}") for i in (0, 1)]
    assert "NLL went from" in run(halves[0], "--test", halves[1], "--resamples", 100)


def test_the_bounds_on_missed_and_referred_rows_are_options(save):
    true = softmax_model(0, 1000, 3)
    path = save({"logits": true.logits, "labels": true.targets})

    flags = ["--json", "--resamples", 100, "--max-referred", 0.1, "--max-missed"]
    for given, bound in [("0.02", 0.02), ("null", None), ("{'1': 0.01}", {"1": 0.01})]:
        targets = json.loads(run(path, *flags, given))["details"]["targets"]
        assert (targets["max_missed"], targets["max_referred"]) == (bound, 0.1)
