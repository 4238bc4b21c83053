"""Runs as training leaves them, made of simulated logits and pictures."""

from dataclasses import replace

import numpy as np
import pytest

from calitune.checks.stored import Audit, Diagnosis, StageDrift, Suspect
from calitune.core.card import Cost, Epoch
from calitune.core.facts import Worded
from calitune.core.params import dotted
from calitune.core.split import Split
from calitune.core.task import task_named
from calitune.dataset.census import Census
from calitune.dataset.entries import Skipped
from calitune.dataset.facts import Duplicates
from calitune.evaluation.run import evaluate_run
from calitune.pipeline.params import Params
from calitune.reporting.page import Contents
from tests.evaluation.simulated import QUICK, fitted, several_labels, softmax_model, two_classes

HOSTILE = "<script>alert(1)</script>[/red]$\\frac$=1+1"
ROWS = 400


def with_code(code):
    """A finding for a test in which only its code matters."""
    return Worded(code=code, message="text")


def simulated_run(model, classes, noise, **targets):
    """`noise` is added to the probe's logits and to the fine-tune's; None is no fine-tune."""
    rng = np.random.default_rng(0)
    val, test = {}, {}
    for seed, split in enumerate((val, test)):
        truth = model(seed, ROWS)
        rows = truth.rows.assign(id="private-" + truth.rows["id"] + ".png")
        rows["subgroup:site"] = rng.choice(["north", HOSTILE], ROWS)
        truth = replace(truth, rows=rows, task=task_named(truth.task.name, classes))
        for regime, deviation in zip(("probe", "finetune"), noise, strict=True):
            if deviation is None:
                split[regime] = split["probe"]
            else:
                logits = truth.logits + rng.normal(0, deviation, truth.logits.shape)
                split[regime] = replace(truth, logits=2 * logits)
    calibrations = {regime: fitted(val[regime], regime, **targets) for regime in val}
    earlier = [Duplicates(differ_in="split", copies=[[HOSTILE, "copy.png"]])]
    evaluation, findings = evaluate_run(calibrations, val, test, QUICK, earlier)

    colours = rng.integers(256, size=(ROWS, 1, 1, 3), dtype=np.uint8)
    pictures = Split(np.broadcast_to(colours, (ROWS, 16, 16, 3)), truth.targets, rows)
    counts = evaluation.shipped.per_class.rows
    suspect = Suspect(row=3, id=HOSTILE, label=classes[0], suggested=classes[1], score=0.9)
    run = Contents(
        evaluation,
        findings,
        pictures,
        params=dotted(Params().model_dump()),
        census=Census(
            classes=classes,
            counts={"train": counts, "val": counts, "test": counts},
            images={"train": ROWS, "val": ROWS, "test": ROWS},
            image_size=16,
            fit="squash",
            grouped=False,
            skipped=[Skipped(HOSTILE, "empty")],
            findings=earlier,
        ),
        diagnosis=Diagnosis(),
        costs=dict.fromkeys(val, Cost(seconds=12.3, trainable_parameters=5130, images_seen=2000)),
        audit=Audit(rows=ROWS, estimated_wrong=1, suspects=[suspect], findings=[]),
        pool=pictures,
        heatmaps=dict.fromkeys(evaluation.shipped.mistakes.row, (pictures.images[0], 1)),
    )
    if noise[1] is None:
        return run
    history = [
        Epoch(epoch=e, train_loss=2 / e, train_accuracy=0.6, val_loss=1.5 / e, val_accuracy=0.65)
        for e in (1, 2, 3)
    ]
    stages = [
        StageDrift(name="stem", rate=0, similarity=1, weight_change=0),
        StageDrift(name="layer1", rate=1e-4, similarity=0.9, weight_change=0.02),
        StageDrift(name="head", rate=1e-3, similarity=None, weight_change=None),
    ]
    diagnosis = Diagnosis(recipe={"epochs": 3, "base_lr": 5e-4}, stages=stages)
    return replace(run, history=history, diagnosis=diagnosis)


@pytest.fixture(scope="session")
def two():
    """A fine-tune that failed, under the sensitivity rule, with awkward names."""
    options = {"rule": "sensitivity", "positive_class": HOSTILE}
    return simulated_run(two_classes, ["گربه", HOSTILE], (0, 4), **options)


@pytest.fixture(scope="session")
def alone():
    """The probe alone, on a hundred classes."""
    classes = [f"a_long_class_name_without_spaces_{k}" for k in range(100)]
    return simulated_run(lambda seed, rows: softmax_model(seed, rows, 100), classes, (0, None))


@pytest.fixture(scope="session")
def several():
    """Multi-label, with a fine-tune that helped."""
    return simulated_run(several_labels, ["grass", "trees", HOSTILE, "ship", "sea"], (3, 0))
