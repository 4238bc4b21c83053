"""Prior shift, on made-up logits."""

import numpy as np
import pytest
from scipy.special import softmax

from calitune.calibration.offsets import fit_offsets
from calitune.core.outputs import Outputs
from calitune.core.split import numbered_rows
from calitune.core.task import SingleLabel
from calitune.decisions.decide import decide
from calitune.decisions.fitting import fit_calibration
from calitune.decisions.params import DecisionParams
from calitune.decisions.single import estimate_prevalences, shift_to_prevalences
from calitune.deployment.refit import refit


def outputs_of(prevalences, count, seed=0, offsets=0.0, scale=1.0):
    """Logits that are calibrated for equal prevalences, before `offsets` and `scale` spoil them."""
    random = np.random.default_rng(seed)
    targets = random.choice(len(prevalences), count, p=prevalences)
    logits = 1.5 * (
        1.5 * np.eye(len(prevalences))[targets] + random.normal(size=(count, len(prevalences)))
    )
    task = SingleLabel(tuple("abc"[: len(prevalences)]))
    return Outputs((logits - offsets) * scale, targets, numbered_rows(count), task)


def test_offsets_are_found_where_they_are_and_only_there():
    spoilt = outputs_of([1 / 3] * 3, 4000, offsets=np.array([1, 0, -1]), scale=2)
    fit, offsets = fit_offsets(spoilt, np.zeros(3))
    assert fit.temperature == pytest.approx(2, rel=0.08)
    np.testing.assert_allclose(offsets - np.mean(offsets), [1, 0, -1], atol=0.12)
    old = fit_calibration(outputs_of([1 / 3] * 3, 1000, seed=1), DecisionParams())
    assert refit(old, spoilt.take(np.arange(400)), DecisionParams()).offsets
    assert refit(old, outputs_of([1 / 3] * 3, 400, scale=2), DecisionParams()).offsets is None


def test_prevalences_are_estimated_without_labels():
    calibration = fit_calibration(outputs_of([1 / 3] * 3, 3000), DecisionParams())
    site = outputs_of([0.8, 0.15, 0.05], 3000, seed=1)
    estimate = estimate_prevalences(calibration, softmax(site.logits, axis=1))
    np.testing.assert_allclose(estimate, [0.8, 0.15, 0.05], atol=0.03)


@pytest.mark.parametrize("rule", ["balanced", "sensitivity"])
def test_a_prior_shift_changes_no_label_under_a_rule_that_ignores_prevalence(rule):
    calibration = fit_calibration(outputs_of([0.5, 0.5], 500), DecisionParams(rule=rule))
    shifted, site = (
        shift_to_prevalences(calibration, np.array([0.97, 0.03])),
        outputs_of([0.5, 0.5], 500, 1),
    )
    old, new = (decide(each, site.task, site.logits) for each in (calibration, shifted))
    np.testing.assert_array_equal(new.labels, old.labels)
    assert (new.probabilities[:, 1] < old.probabilities[:, 1]).all()
