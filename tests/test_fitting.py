"""`calitune.fit`, from a caller's side."""

import json
import logging
import random
import shutil
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from PIL import Image

import calitune
from calitune.bundle import open_bundle
from calitune.core.callers import SiteCaller
from calitune.deployment.site import evaluate_site, site_json
from tests.dataset.subjects import digest_of_file, patch

TINY = {
    "data.image_size": 32,
    "model.backbone": "timm:test_resnet",
    "model.weights": "random",
    "finetune.epochs": 1,
    "calibration.resamples": 100,
}


@pytest.fixture(scope="module")
def frame(digits, tmp_path_factory):
    """120 digits as files, the last 30 of them held out."""
    folder, split = tmp_path_factory.mktemp("digits"), digits[0]
    for row in range(120):
        Image.fromarray(split.images[row]).save(folder / f"{row}.png")
    return pd.DataFrame(
        {
            "path": [folder / f"{row}.png" for row in range(120)],
            "label": split.targets[:120] % 3,
            "split": ["train"] * 90 + ["test"] * 30,
        }
    )


def files_of(result):
    return {file.name: file.read_bytes() for file in result.bundle.iterdir()}


def host():
    draws = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    settings = Image.MAX_IMAGE_PIXELS, list(warnings.filters), logging.root.level
    return draws, settings, torch.is_grad_enabled(), torch.get_num_threads()


def test_held_out_labels_change_nothing_under_folds_and_the_caller_is_untouched(
    frame, tmp_path, capsys
):
    first = calitune.fit(frame, tmp_path / "first", TINY)
    shuffled = frame.copy()
    shuffled.loc[90:, "label"] = np.random.default_rng(0).permutation(frame["label"][90:])
    given, before = shuffled.copy(), host()
    second = calitune.fit(shuffled, tmp_path / "second", TINY)

    assert host() == before and shuffled.equals(given) and capsys.readouterr() == ("", "")
    assert files_of(second) == files_of(first)
    suspects = [(r.bundle.parent / "suspects.csv").read_text() for r in (first, second)]
    assert suspects[0] == suspects[1] and len(suspects[0].splitlines()) == 1 + 90
    assert second.summary["probe"]["val"] == first.summary["probe"]["val"]
    assert second.summary["probe"]["test"] != first.summary["probe"]["test"]
    assert "&lt;html" in first._repr_html_() and "<script" not in first._repr_html_()
    assert str(first).startswith("first: 3 classes")
    opening, about_data, _ = str(first).partition("open it in a browser.")
    assert about_data and len(opening.splitlines()) <= 12
    assert "1 of the 30 held-out images has a relative" in opening.partition("\n1. ")[0]
    assert not any("dvc " in finding.message for finding in first.findings)
    assert first.summary["model"] == second.summary["model"] == first.predictor.model
    assert "calitune.fit(frame, " in str(first) and "dvc " not in str(first)


@pytest.mark.slow
def test_a_budget_gives_parameters_that_repeat_the_run(frame, tmp_path):
    planned = calitune.fit(frame, tmp_path, TINY | {"data.folds": 0}, minutes=0)
    assert planned.params["finetune.epochs"] == 0
    before = files_of(planned)
    assert files_of(calitune.fit(frame, tmp_path, planned.params)) == before


@pytest.mark.slow
@pytest.mark.parametrize(("half", "mark"), [(0, -1), (1, np.nan)])
def test_whichever_cells_are_unknown_the_model_learns_the_true_shares(digits, tmp_path, half, mark):
    """The labels are: even, five or more, and has a loop.

    Each case hides the cells that the other shows. Were they read as absent or as present, the
    probabilities would be off by 0.2 or more on average.
    """
    images, digit = digits[0].images, digits[0].targets
    cells = np.c_[digit % 2 == 0, digit >= 5, np.isin(digit, [0, 6, 8, 9])].astype(float)
    unknown = np.random.default_rng(0).integers(2, size=cells.shape) == half
    np.savez(tmp_path / "a.npz", images=images, labels=np.where(unknown, mark, cells))
    result = calitune.fit(tmp_path / "a.npz", tmp_path / "out", TINY | {"data.folds": 0})

    predicted = np.array([[*p.probabilities.values()] for p in result.predictor.predict(images)])
    assert predicted[unknown].mean() == pytest.approx(cells[unknown].mean(), abs=0.08)
    assert ((predicted > 0.5) == cells)[unknown].mean() > 0.7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": [1, 2]}, "not a list"),
        ({"params": {"finetune.epoch": 1}}, "Did you mean epochs"),
        ({"params": TINY | {"decision.positive_class": "9"}}, "positive_class"),
        ({"params": {"finetune.base_lr": np.nan}}, "base_lr is nan"),
        ({"minutes": "5"}, "minutes is '5'"),
    ],
)
def test_bad_input_is_refused_by_name(frame, tmp_path, changes, message):
    with pytest.raises(calitune.CalituneError, match=message):
        calitune.fit(**{"source": frame, "out": tmp_path} | changes)
    assert list(tmp_path.iterdir()) == []


def test_an_out_inside_the_source_is_refused_and_not_made(tmp_path):
    with pytest.raises(calitune.CalituneError, match="results is inside the source"):
        calitune.fit(tmp_path, tmp_path / "results", TINY)
    assert list(tmp_path.iterdir()) == []


def test_fit_overwrites_nothing_but_its_own_results(frame, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(calitune.CalituneError, match="not overwritten"):
        calitune.fit(frame, tmp_path, TINY)


QUICK = TINY | {"finetune.epochs": 0, "data.folds": 0}


@pytest.fixture(scope="module")
def _earlier(frame, tmp_path_factory):
    return calitune.fit(frame, tmp_path_factory.mktemp("earlier"), QUICK).bundle.parent


@pytest.fixture
def out(_earlier, tmp_path):
    """A folder with the results of an earlier fit."""
    return shutil.copytree(_earlier, tmp_path / "out")


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.mark.slow
def test_a_second_fit_keeps_what_the_user_changed_and_tidies_up_after_a_kill(frame, out):
    names = contents(out).keys()
    (out / "suspects.csv").write_text("my notes")
    (out / "bundle/model.onnx").write_text("my export")
    (out / ".partial-x1y2/prepared").mkdir(parents=True)
    (out / ".partial-x1y2/.gitignore").touch()
    (out / ".partial-x1y2/prepared/images.npy").write_text("decoded images")
    with pytest.warns(UserWarning, match="suspects.csv and bundle to .*kept-1"):
        calitune.fit(frame, out, QUICK)
    after = contents(out)
    assert after["kept-1/suspects.csv"] == b"my notes"
    assert after["kept-1/bundle/model.onnx"] == b"my export"
    assert {name for name in after if not name.startswith("kept-1/")} == names

    with warnings.catch_warnings(action="error", category=UserWarning):
        calitune.fit(frame, out, QUICK)
    assert contents(out).keys() == after.keys()


@pytest.mark.slow
def test_an_interrupted_fit_leaves_the_old_results_and_nothing_mapped(frame, out, monkeypatch):
    before, rename, rmtree, mapped = contents(out), Path.rename, shutil.rmtree, []

    def interrupted(source, target):
        if (
            source.name == "report.html"
            and source.parent.name == "metrics"
            and target.parent == out
        ):
            raise KeyboardInterrupt  # at the very last move
        return rename(source, target)

    def watched(folder, **options):
        mapped.extend(m.path for m in psutil.Process().memory_maps() if str(folder) in m.path)
        rmtree(folder, **options)

    monkeypatch.setattr(Path, "rename", interrupted)
    monkeypatch.setattr(shutil, "rmtree", watched)
    with pytest.raises(KeyboardInterrupt):
        calitune.fit(frame, out, QUICK | {"seed": 1})
    assert contents(out) == before
    # A refusal from deep inside a stage, whose traceback refers to the mapped images.
    with pytest.raises(calitune.CalituneError, match="not known"):
        calitune.fit(frame, out, QUICK | {"model.backbone": "timm:no_such_net"}, minutes=0)
    with pytest.raises(calitune.CalituneError, match="head_width"):
        settings = {"finetune.epochs": 1, "finetune.head": "mlp", "finetune.head_width": 1}
        pretrained = {"model.backbone": "timm:resnet18.a1_in1k", "model.weights": "pretrained"}
        calitune.fit(frame, out, QUICK | settings | pretrained | {"finetune.flips": "none"})
    assert mapped == [] and contents(out) == before


def test_a_linked_result_is_refused_in_one_line(frame, out):
    (out / "bundle").rename(out.parent / "served")
    (out / "bundle").symlink_to(out.parent / "served")
    with pytest.raises(calitune.CalituneError, match="is a link"):
        calitune.fit(frame, out, QUICK)


def test_dotted_and_nested_parameters_both_hold(frame, tmp_path):
    result = calitune.fit(frame, tmp_path, QUICK | {"data": {"fit": "pad"}})
    stored = json.loads((result.bundle / "bundle.json").read_bytes())["preprocessing"]
    assert (stored["size"], stored["fit"]) == (32, "pad")
    with pytest.raises(calitune.CalituneError, match=r"data\.image_size is given twice"):
        calitune.fit(frame, tmp_path, QUICK | {"data": {"image_size": 48}})


def test_a_notebook_gets_the_predictions_the_figures_and_what_was_left_out(frame, tmp_path):
    named = frame.assign(label=frame["label"].map({0: "NA", 1: "=1+1", 2: "007"}))
    lost = pd.DataFrame({"path": [tmp_path / "lost.png"], "label": "NA", "split": "train"})
    options = {"data.skip_unreadable": True, "data.group_by": "none"}
    result = calitune.fit(pd.concat([named, lost]), tmp_path / "out", QUICK | options)
    assert "Skipped 1 (" in str(result) and "lost.png" in str(result)

    table, classes = result.predictions, result.predictor.classes
    assert [*table] == ["id", "split", "truth", "path", "label", "confidence", "refer", *classes]
    held_out = named[90:].sort_values("path", key=lambda paths: paths.map(str))
    test = table[table["split"] == "test"].sort_values("id")
    predicted = list(result.predictor.predict(held_out))
    assert list(test["truth"]) == list(held_out["label"]) and set(table["split"]) == {"val", "test"}
    assert [*zip(test["label"], test["refer"], strict=True)] == [
        (p.label, p.refer) for p in predicted
    ]
    np.testing.assert_allclose(
        test[classes], [[*p.probabilities.values()] for p in predicted], atol=1e-4
    )

    figures = calitune.evaluate(result.bundle, named, {"data.group_by": "none"})
    assert (figures["seen"], figures["rows"], figures["model"]) == (90, 30, result.summary["model"])
    assert figures["accuracy"] == pytest.approx((test["truth"] == test["label"]).mean(), abs=1e-6)
    assert dir(calitune) == sorted(calitune.__all__)


def test_a_list_may_be_an_array_or_a_frames_columns(frame, tmp_path):
    wide = frame.assign(site="a", scanner="b")
    lists = {"data.subgroup_columns": wide.columns[-2:], "data.window": np.array([0, 255])}
    result = calitune.fit(wide, tmp_path, QUICK | lists)
    assert '"data.subgroup_columns": ["site", "scanner"], "data.window": [0, 255]' in str(result)


def test_images_and_corrections_may_be_in_memory(frame, tmp_path):
    held = frame.assign(path=[{"bytes": path.read_bytes(), "path": None} for path in frame["path"]])
    wrong = pd.DataFrame({"id": ["nobody.png"], "new_label": [0]})
    with pytest.raises(calitune.CalituneError, match=r"no labelled image has the id 'nobody\.png'"):
        calitune.fit(held, tmp_path, TINY, corrections=wrong)
    result = calitune.fit(held, tmp_path, TINY | {"finetune.epochs": 0}, corrections=wrong[:0])
    assert list(result.predictor.classes) == ["0", "1", "2"]


@pytest.mark.slow
def test_unlabelled_images_and_their_answers_need_no_source(frame, tmp_path):
    """A multi-label task, with one label that only chosen images have."""
    answers = pd.DataFrame({"id": [f"unlabelled/{row}.png" for row in range(100)]})
    answers["new_label"] = frame["label"].map({0: "a", 1: "a|b", 2: "no label"})
    answers["picked"] = ["random"] * 70 + ["chosen"] * 30
    answers.loc[70:74, "new_label"] = "rare"
    params = TINY | {"data.task": "multi"}
    folder = frame["path"][0].parent
    result = calitune.fit(None, tmp_path, params, unlabelled=folder, corrections=answers)
    assert list(result.predictor.classes) == ["a", "b", "rare"]
    audited = set(pd.read_csv(tmp_path / "suspects.csv")["id"])
    assert result.summary["held_out"]["images"] == len(set(answers["id"][:70]) - audited)


@pytest.mark.slow
def test_a_bundle_is_not_judged_by_the_subjects_that_it_learnt_from(tmp_path):
    def save(subjects, views):
        for subject, view in product(subjects, views):
            path = tmp_path / f"images/{'ab'[subject % 2]}/patient{subject}/{view}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(patch(subject, view)).save(path)

    save(range(30), range(3))
    result = calitune.fit(tmp_path / "images", tmp_path / "out", TINY | {"finetune.epochs": 0})
    held_out, seen = result.summary["held_out"]["images"], open_bundle(result.bundle).seen.split()
    digests = {digest_of_file(path)[:13] for path in tmp_path.glob("images/*/*/*")}
    assert len(seen) == 90 - held_out and set(seen) < digests and held_out % 3 == 0
    assert "too few groups to judge by" in str(result) and "shown to hold" not in str(result)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert page.count('<div class="group">') == 6

    save(range(32), range(4))  # a new view of each subject, and two new subjects
    figures = json.loads(site_json(evaluate_site(SiteCaller(result.bundle, tmp_path / "images"))))
    assert (figures["seen"], figures["rows"]) == (len(seen) // 3 * 4, held_out // 3 * 4 + 8)
