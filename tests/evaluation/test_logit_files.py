"""`calitune calibrate`, and the files that it reads."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax, softmax
from typer import Typer
from typer.testing import CliRunner

from calitune import CalituneError, fit_temperature
from calitune.cli.calibrate import calibrate
from calitune.core import progress
from calitune.evaluation import logit_files
from calitune.evaluation.logit_table import Form
from tests.evaluation.simulated import softmax_model

CLEAN = "label,cat,dog,owl\ndog,-1.5,2.25,0\nowl,0.5,1,3\n"
VAL = {"logits": [4, 2, 1, -1, -2, -4], "labels": [1, 1, 0, 0, 1, 0]}
TEST = {"logits": [3, 1.5, 0.5, -0.5, -1.5, -3], "labels": [1, 1, 1, 0, 0, 0]}


@pytest.fixture
def save(tmp_path):
    def write(content, name="val"):
        if isinstance(content, dict):
            np.savez(tmp_path / name, **content)
            return tmp_path / f"{name}.npz"
        (tmp_path / f"{name}.csv").write_text(content, encoding="utf-8")
        return tmp_path / f"{name}.csv"

    return write


def read_splits(val, test, **form):
    return logit_files.read_splits(val, test, Form(**form))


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


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "Label;cat;dog;owl\r\nDog;-1,5;2,250;0\r\nowl;0,5;1;3\r\n",
        ",label,cat,dog,owl\n0,dog,-1.5,2.25,0\n1,owl,0.5,1,3\n",
        "Unnamed: 0,cat,dog,owl,label\n7,-1.5,2.25,0,1\n9,0.5,1,3,2\n",
        "id,label,cat,dog,owl\na.png,1.0,−1.5,225e-2,0\nb.png,2.0,.5,+1,3\n",
        {
            "logits": [[-1.5, 2.25, 0], [0.5, 1, 3]],
            "labels": ["dog", "owl"],
            "classes": ["cat", "dog", "owl"],
        },
    ],
)
def test_every_spelling_of_a_single_label_file_reads_alike(save, content):
    val, _ = read_splits(save(content), None, probabilities=False)
    assert val.logits.tolist() == [[-1.5, 2.25, 0], [0.5, 1, 3]]
    assert val.targets.tolist() == [1, 2]
    assert list(val.classes) == ["cat", "dog", "owl"]


def test_a_label_that_names_a_column_is_no_index(save):
    val, _ = read_splits(save("label,1,2\n1,5,0\n2,0,5\n"), None, probabilities=False)
    assert val.targets.tolist() == [0, 1]


def test_one_logit_is_two_classes_and_a_blank_group_is_its_own(save):
    path = save("label,z,group\n1,2,ann\n0,-3,ann\n0,1,\n1,1,\n")
    val, _ = read_splits(path, None, probabilities=False)
    assert val.logits.tolist() == [[0, 2], [0, -3], [0, 1], [0, 1]]
    assert len(set(val.groups)) == 3


def test_held_out_columns_are_matched_by_name(save):
    moved = save("owl,label,cat,dog\n0,dog,-1.5,2.25\n3,owl,0.5,1\n", "test")
    val, test = read_splits(save(CLEAN), moved, probabilities=False)
    assert (test.logits == val.logits).all() and (test.targets == val.targets).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,cat,dog,owl\n", "no rows"),
        ("label\ncat\n", "needs a column of logits"),
        ("label,cat,cat,owl\ncat,1,2,3\n", "two columns named 'cat'"),
        (CLEAN + "cat,1,nan,2\n", "line 4, column 'dog': 'nan'"),
        (CLEAN + "cat,1,,2\n", "line 4, column 'dog': ''"),
        (CLEAN + 'cat,1,"1,234",2\n', "line 4, column 'dog': '1,234'"),
        (CLEAN + "fox,1,2,3\n", "line 4: the label 'fox'"),
        ("label,cat,dog,owl\n3,1,2,3\n", "line 2: the label '3'.* 0 to 2"),
        ("label,cat,dog,fox\ncat,1,2,3\n", "only one of .* has the class 'fox'"),
        ("label,cat,dog\ncat,1,2\n", "has 3 classes, and .* has 2"),
        ("label,owl,cat,dog\n0,1,2,3\n", "another order"),
        ("n,label,a,b\n" + "".join(f"{n},a,1.5,2.5\n" for n in range(20)), "'n'.* not look like"),
        ({"scores": [1.0]}, r"must hold `logits` and `labels`; it holds \['scores'\]"),
        (VAL | {"labels": np.array(VAL["labels"], object)}, "not of Python objects"),
        (VAL | {"classes": ["a"]}, "2 different names"),
        (VAL | {"groups": [1]}, "one value per row"),
        (VAL | {"logits": [4, 2, np.inf, -1, -2, -4]}, "test.npz: row 2"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(save, content, message):
    with pytest.raises(CalituneError, match=message):
        read_splits(save(CLEAN), save(content, "test"), probabilities=False)


def test_a_truncated_archive_is_refused(save):
    path = save(VAL)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(CalituneError, match="cannot read"):
        read_splits(path, None, probabilities=False)


def model(classes=3, rows=200):
    random = np.random.default_rng(0)
    labels = np.arange(rows) % classes
    return random.normal(size=(rows, classes)) + 2 * np.eye(classes)[labels], labels


def as_csv(logits, labels, names, **more):
    return pd.DataFrame(logits, columns=names).assign(label=labels, **more).to_csv(index=False)


@pytest.mark.parametrize("names", [["cat", "dog", "owl"], ["logit_0", "logit_1", "logit_2"]])
@pytest.mark.parametrize("named_labels", [True, False])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("pred", lambda z: z.argmax(1)),
        ("fold", lambda z: 0),
        ("image_id", lambda z: np.arange(200) * 7),
        ("confidence", lambda z: softmax(z, 1).max(1)),
        ("ward", lambda z: np.arange(200) % 4),
        ("sureness", lambda z: softmax(z, 1).max(1)),
        ("top", lambda z: z.max(1)),
    ],
)
def test_a_column_that_is_no_class_is_named(save, names, named_labels, name, make):
    logits, labels = model()
    cells = np.array(names)[labels] if named_labels else labels
    path = save(as_csv(logits, cells, names, **{name: make(logits)}))
    with pytest.raises(CalituneError, match=f"the column '{name}' .* --logits"):
        read_splits(path, None)
    val, _ = read_splits(path, None, logits=",".join(names))
    assert np.allclose(val.logits, logits) and np.array_equal(val.targets, labels)


@pytest.mark.parametrize("probabilities", [False, True])
def test_a_class_without_a_label_is_still_a_class(save, probabilities):
    logits, labels = (part[model()[1] < 2] for part in model())
    path = save(as_csv(softmax(logits, 1) if probabilities else logits, labels, list("abc")))
    assert read_splits(path, None, probabilities=probabilities)[0].classes == ("a", "b", "c")


@pytest.mark.parametrize(("first_column", "first_label"), [(0, 0), (1, 0), (1, 1)])
def test_numbered_columns_are_matched_by_their_numbers(save, first_column, first_label):
    logits, labels = model(classes=12)
    names = [f"logit_{number + first_column}" for number in range(12)]
    order = np.argsort(names)
    val, _ = read_splits(save(as_csv(logits[:, order], labels + first_label, sorted(names))), None)
    assert np.allclose(val.logits, logits) and np.array_equal(val.targets, labels)


def test_labels_may_be_the_ends_of_the_columns_names(save):
    val, _ = read_splits(save("label,logit_dog,logit_cat\ncat,-1,2\ndog,3,0.5\n"), None)
    assert val.targets.tolist() == [1, 0]


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize(("scale", "decimals"), [(100, 6), (100, 0), (1, 1), (1, 2)])
def test_percent_and_rounded_probabilities_are_recognised(save, classes, scale, decimals):
    logits, labels = model(classes)
    saved = (softmax(logits, 1) * scale).round(decimals)
    path = save(as_csv(saved, labels, list("abcdefghij")[:classes]))
    with pytest.raises(CalituneError, match="look like probabilities"):
        read_splits(path, None)
    val, _ = read_splits(path, None, probabilities=True)
    assert np.abs(softmax(val.logits, 1) - softmax(logits, 1)).mean() < 0.5 / scale / 10**decimals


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


SCORES = np.array([[2, -1, 0.5], [-3, -2, -1], [1, 4, -0.5], [-1, -4, 3]])
FLAGS = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0], [0, 0, 1]])
TAGS = ["car", "sea", "tree"]


def tags_csv(values=SCORES, columns=TAGS, **more):
    return pd.DataFrame(values, columns=columns).assign(**more).to_csv(index=False)


@pytest.mark.parametrize(
    ("content", "form"),
    [
        ({"logits": SCORES, "labels": FLAGS.astype(bool), "classes": TAGS}, {}),
        (tags_csv(label=["tree|car", "", "car | sea", "Tree"]), {}),
        (tags_csv(label=["2 0", "", "0 1", "2"]), {"label_separator": " "}),
        (
            tags_csv(expit(SCORES), label=["car|tree", "", "car|sea", "tree"]),
            {"probabilities": True},
        ),
        (
            tags_csv(np.hstack([FLAGS, SCORES[:, ::-1]]), [*TAGS, "c", "b", "a"]),
            {"labels": "car, sea, tree", "logits": "a,b,c"},
        ),
    ],
)
def test_every_spelling_of_a_multi_label_file_reads_alike(save, content, form):
    val, _ = read_splits(save(content), None, **form)
    assert (val.task.name, list(val.classes)) == ("multi", TAGS)
    assert np.allclose(val.logits, SCORES) and np.array_equal(val.targets, FLAGS)


def test_held_out_labels_are_matched_by_name_and_may_be_unknown(save):
    val = save({"logits": SCORES, "labels": FLAGS, "classes": TAGS})
    labels = np.where(SCORES == 4, np.nan, FLAGS)[:, ::-1]
    moved = save({"logits": SCORES[:, ::-1], "labels": labels, "classes": TAGS[::-1]}, "test")
    _, test = read_splits(val, moved)
    assert np.array_equal(test.logits, SCORES)
    assert np.array_equal(test.targets, np.where(SCORES == 4, -1, FLAGS))


def test_one_hot_labels_need_the_task(save):
    path = save({"logits": SCORES, "labels": np.eye(3)[[0, 1, 1, 2]]})
    with pytest.raises(CalituneError, match=r"one-hot.*--task single"):
        read_splits(path, None)
    assert read_splits(path, None, task="single")[0].targets.tolist() == [0, 1, 1, 2]
    assert read_splits(path, None, task="multi")[0].targets.shape == (4, 3)


@pytest.mark.parametrize(
    ("content", "form", "message"),
    [
        ({"logits": expit(SCORES), "labels": FLAGS}, {}, "--probabilities"),
        ({"logits": expit(SCORES) * 100, "labels": FLAGS}, {}, "--probabilities"),
        ({"logits": SCORES, "labels": FLAGS}, {"probabilities": True}, "row 0 .* not hold prob"),
        ({"logits": SCORES, "labels": FLAGS[:3]}, {}, r"shape \(4, 3\), and labels \(3, 3\)"),
        ({"logits": SCORES, "labels": FLAGS / 2}, {}, "holds 0.5"),
        ({"logits": SCORES, "labels": FLAGS}, {"task": "single"}, "row 0 .* exactly one"),
        (tags_csv(label=["car|sea", "", "car|boat", "sea"]), {}, "line 4: the label 'boat'"),
        (tags_csv(a=1, b=0), {"labels": "a,b"}, "--logits must name 2"),
    ],
)
def test_a_bad_multi_label_file_is_named(save, content, form, message):
    with pytest.raises(CalituneError, match=message):
        read_splits(save(content), None, **form)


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


def top_two(p):
    return np.where(p >= np.sort(p, axis=1)[:, [-2]], p, 0)


WRITTEN = {
    "a rounding error below 0": lambda p: np.where(p < 1e-3, -1e-7, p),
    "a rounding error above 1": lambda p: np.where(p > 0.99, 1 + 1e-6, p),
    "half precision": lambda p: p.astype(np.float16),
    "uint8": lambda p: np.rint(p * 255).astype(np.uint8),
    "uint8, cut off": lambda p: np.minimum(p * 256, 255).astype(np.uint8),
    "int8": lambda p: (np.rint(p * 255) - 128).astype(np.int8),
    "uint16": lambda p: np.rint(p * 65535).astype(np.uint16),
}


@pytest.mark.parametrize("classes", [1, 2, 10, 100])
@pytest.mark.parametrize("written", WRITTEN)
def test_probabilities_are_never_taken_for_logits_however_written(save, classes, written):
    logits, labels = model(max(classes, 2), rows=500)
    exact = softmax(3 * logits, axis=1)
    path = save({"logits": WRITTEN[written](exact[:, -classes:]), "labels": labels})
    with pytest.raises(CalituneError, match="look like probabilities"):
        read_splits(path, None)
    val, _ = read_splits(path, None, probabilities=True)
    assert np.abs(softmax(val.logits, 1) - exact).max(axis=1).mean() < 0.01 + classes / 1000


def test_a_quantised_softmax_gets_about_its_true_temperature(save):
    true = softmax_model(0, 4000, 3, spread=1, scale=2)
    quantised = WRITTEN["uint8"](softmax(true.logits, axis=1))
    path = save({"logits": quantised, "labels": true.targets})
    result = json.loads(run(path, "--probabilities", "--json", "--resamples", 100))
    expected = fit_temperature(true.logits, true.targets).temperature
    assert result["temperature"] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("scale", [1, 100, 255])
def test_scores_whose_rows_do_not_sum_to_one_are_converted_or_named(save, scale):
    logits, labels = model(10)
    kept = top_two(softmax(2 * logits, axis=1))
    short = save({"logits": kept * scale, "labels": labels}, "short")
    sigmoids = save({"logits": expit(2 * logits - 3) * scale, "labels": labels})
    for path in (short, sigmoids):
        with pytest.raises(CalituneError, match="look like probabilities"):
            read_splits(path, None)
    with progress.shown(said := io.StringIO()):
        val, _ = read_splits(short, None, probabilities=True)
    assert np.allclose(softmax(val.logits, 1), kept / kept.sum(1, keepdims=True), atol=0.02)
    assert "sum to less than 1" in said.getvalue()
    with pytest.raises(CalituneError, match="divide sigmoids"):
        read_splits(sigmoids, None, probabilities=True)


@pytest.mark.parametrize("classes", [2, 3, 10, 300])
@pytest.mark.parametrize(
    "make",
    [
        lambda z: z - z.mean(axis=1, keepdims=True),
        lambda z: log_softmax(z, axis=1),
        lambda z: np.maximum(z, 0),  # after a ReLU
        lambda z: 20 + 2 * z,  # CLIP's
        lambda z: 0.2 + z / 50,  # cosines
        lambda z: z + 1000,
        lambda z: 0.7 + z / 100,  # a model that has learnt little
        lambda z: np.rint(100 + 15 * z),  # quantised
        lambda z: 100.0 * (z == z.max(axis=1, keepdims=True)),
    ],
)
def test_logits_of_any_usual_kind_are_not_taken_for_probabilities(save, classes, make):
    logits, labels = model(classes)
    val, _ = read_splits(save({"logits": make(logits), "labels": labels}), None)
    assert np.allclose(val.logits, make(logits))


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


def test_one_logit_does_not_go_with_three_names(save):
    with pytest.raises(CalituneError, match="two classes, and the labels are a, b, c"):
        read_splits(save("label,z\na,1\nb,-2\nc,3\n"), None)


def test_labels_of_one_and_minus_one_are_refused(save):
    table = tags_csv(np.hstack([2 * FLAGS - 1, SCORES]), [*TAGS, "a", "b", "c"])
    for content, form in [
        ({"logits": SCORES, "labels": 2 * FLAGS - 1}, {}),
        (table, {"labels": "car,sea,tree", "logits": "a,b,c"}),
    ]:
        with pytest.raises(CalituneError, match="never say that one is absent"):
            read_splits(save(content), None, **form)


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


def test_columns_from_one_need_a_label_that_shows_where_labels_start(save):
    with pytest.raises(CalituneError, match="count from 0 or from 1"):
        read_splits(save("label,z1,z2,z3\n1,-1,2,0\n2,3,0.5,0\n"), None)


def test_the_bounds_on_missed_and_referred_rows_are_options(save):
    true = softmax_model(0, 1000, 3)
    path = save({"logits": true.logits, "labels": true.targets})

    flags = ["--json", "--resamples", 100, "--max-referred", 0.1, "--max-missed"]
    for given, bound in [("0.02", 0.02), ("null", None), ("{'1': 0.01}", {"1": 0.01})]:
        targets = json.loads(run(path, *flags, given))["details"]["targets"]
        assert (targets["max_missed"], targets["max_referred"]) == (bound, 0.1)
