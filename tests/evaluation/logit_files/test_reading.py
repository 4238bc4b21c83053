"""Files of logits are read alike however they are written, or refused with the cause."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax, softmax

from calitune import CalituneError
from calitune.core import progress
from calitune.evaluation import logit_files
from calitune.evaluation.logit_table import Form
from tests.evaluation.logit_files.samples import CLEAN, VAL, WRITTEN, as_csv, model


def read_splits(val, test, **form):
    return logit_files.read_splits(val, test, Form(**form))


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


def top_two(p):
    return np.where(p >= np.sort(p, axis=1)[:, [-2]], p, 0)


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


def test_columns_from_one_need_a_label_that_shows_where_labels_start(save):
    with pytest.raises(CalituneError, match="count from 0 or from 1"):
        read_splits(save("label,z1,z2,z3\n1,-1,2,0\n2,3,0.5,0\n"), None)
