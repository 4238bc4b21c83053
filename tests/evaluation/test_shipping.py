"""The fine-tune ships unless validation shows it to be worse than the probe."""

from dataclasses import replace

import numpy as np
import pytest

from calitune.core.outputs import Outputs
from calitune.core.split import numbered_rows
from calitune.core.task import MultiLabel, SingleLabel
from calitune.decisions.fitting import fit_calibration
from calitune.decisions.params import DecisionParams
from calitune.evaluation.shipping import regime_to_ship

TASKS = [SingleLabel(("a", "b", "c")), MultiLabel(("a", "b", "c"))]


def model(task, rows, skill, seed):
    labels = np.arange(rows) % 3
    logits = skill * (np.eye(3)[labels] - 0.5) + np.random.default_rng(seed).normal(size=(rows, 3))
    targets = labels if task.exclusive else np.eye(3, dtype=np.int8)[labels]
    return Outputs(logits, targets, numbered_rows(rows), task)


def shipped(probe, finetune):
    val = {"probe": probe, "finetune": finetune}
    calibrations = {name: fit_calibration(each, DecisionParams()) for name, each in val.items()}
    return regime_to_ship(calibrations, val)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
@pytest.mark.parametrize(("rows", "expected"), [(45, "finetune"), (1500, "probe")])
def test_a_weaker_fine_tune_ships_until_enough_images_show_it(task, rows, expected):
    probe, finetune = model(task, rows, 2, seed=0), model(task, rows, 1.6, seed=2)
    assert finetune.least_nll() > probe.least_nll()
    assert shipped(probe, finetune) == expected
    assert shipped(finetune, probe) == "finetune"


def test_the_same_labels_with_useless_confidences_do_not_ship():
    probe = model(TASKS[0], 900, 2, seed=0)
    assert shipped(probe, replace(probe, logits=3 * np.eye(3)[probe.logits.argmax(1)])) == "probe"


def test_overconfidence_that_a_temperature_mends_is_no_fault():
    probe, finetune = (model(TASKS[0], 900, 2, seed) for seed in (0, 1))
    assert shipped(probe, replace(finetune, logits=5 * finetune.logits)) == "finetune"


def test_a_run_of_no_epochs_ships_the_probe():
    probe = model(TASKS[0], 45, 2, seed=0)
    assert shipped(probe, probe) == "probe"
