"""Chains of `calitune recalibrate`, at simulated sites whose truth is known."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from calitune.bundle import Bundle, Provenance, Recalibration
from calitune.core.files import write_json
from calitune.core.outputs import Outputs
from calitune.core.split import numbered_rows
from calitune.core.task import UNKNOWN, SingleLabel
from calitune.decisions import multi, single
from calitune.decisions.decide import decide
from calitune.decisions.fitting import fit_calibration
from calitune.decisions.params import DecisionParams
from calitune.deployment import recalibration
from calitune.deployment.refit import refit
from calitune.prediction.engine import Scored
from tests.bundles import PREPROCESSING
from tests.evaluation.simulated import several_labels

pytestmark = pytest.mark.slow

EVEN, THREE = [0.25] * 4, [1 / 3, 1 / 3, 1 / 3, 0]
SITES = [EVEN, THREE, [0.7, 0.1, 0.1, 0.1], [0, 0.5, 0.45, 0.05]]
PLAIN = DecisionParams()


def site_of(proportions, count, seed=0, trained=None, apart=2.8):
    """Twice the logits of the best model for the `trained` proportions, by default equal ones."""
    random, classes = np.random.default_rng(seed), len(proportions)
    targets = random.choice(classes, count, p=proportions)
    logits = apart * (apart * np.eye(classes)[targets] + random.normal(size=(count, classes)))
    logits += np.log(trained or 1)
    return Outputs(2 * logits, targets, numbered_rows(count), SingleLabel(tuple("abcd"[:classes])))


def labels(calibration, site):
    return decide(calibration, site.task, site.logits).labels


def accuracy(calibration, site):
    return np.mean(labels(calibration, site) == site.targets)


def estimated(calibration, site):
    probabilities = decide(calibration, site.task, site.logits).probabilities
    return single.estimate_prevalences(calibration, probabilities)


TRAINED, CHECK = fit_calibration(site_of(EVEN, 1000), PLAIN), site_of(EVEN, 4000, 1)
BEST = CHECK.hits().mean()


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["labelled", "unlabelled", "stated"]),
            st.sampled_from(SITES),
            st.sampled_from([60, 400]),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_after_any_chain_the_true_prevalences_restore_the_model(chain):
    calibration = TRAINED
    for seed, (method, proportions, count) in enumerate(chain, 2):
        site = site_of(proportions, count, seed)
        if method == "labelled":
            calibration = refit(calibration, site, PLAIN)
        else:
            stated = np.maximum(proportions, 0.001)
            found = estimated(calibration, site) if method == "unlabelled" else stated / sum(stated)
            calibration = single.shift_to_prevalences(calibration, found)
    restored = single.shift_to_prevalences(calibration, np.array(EVEN))
    balanced = calibration.replace(decision=DecisionParams(rule="balanced"))
    assert min(accuracy(restored, CHECK), accuracy(balanced, CHECK)) > BEST - 0.025
    np.testing.assert_allclose(estimated(calibration, CHECK), EVEN, atol=0.06)


@pytest.mark.parametrize(("count", "has_offsets"), [(40, False), (1000, True)])
def test_a_class_that_the_site_lacks_keeps_its_place_in_the_sets(count, has_offsets):
    new = refit(TRAINED, site_of(THREE, count, 3), PLAIN)
    assert bool(new.offsets) == has_offsets
    if not has_offsets:
        assert new.frequencies == TRAINED.frequencies
        assert new.thresholds.conformal_by_class[3] == TRAINED.thresholds.conformal_by_class[3]
    in_set = decide(new, CHECK.task, CHECK.logits).sets[:, 3]
    assert in_set[CHECK.targets == 3].mean() > 0.85 and in_set[CHECK.targets != 3].mean() < 0.1
    assert estimated(new, site_of(THREE, 1000, 4))[3] < 0.02


def test_too_few_positives_leave_the_sensitivity_threshold_on_the_same_images():
    decision = DecisionParams(rule="sensitivity", positive_class="b")
    old, check = (
        fit_calibration(site_of([0.5, 0.5], 500, apart=1.5), decision),
        site_of([0.5] * 2, 999),
    )
    new = refit(old, site_of([0.97, 0.03], 300, 1, apart=1.5), decision)
    assert new.offsets and new.thresholds.sensitivity < old.thresholds.sensitivity
    np.testing.assert_array_equal(labels(new, check), labels(old, check))
    [found] = [each for each in new.findings if each.code == "sensitivity_unsupported"]
    assert (list(found.classes), found.sample.source) == (["b"], "site")


@pytest.mark.parametrize(
    ("trained", "val"), [([0.85, 0.05, 0.05, 0.05], EVEN), (EVEN, SITES[2]), (EVEN, THREE)]
)
def test_validation_need_not_have_the_proportions_of_training(trained, val):
    calibration = fit_calibration(
        site_of(val, 3000, 5, trained, 2), DecisionParams(rule="balanced")
    )
    # The temperature, which is higher on such rows, flattens the proportions of training a little.
    np.testing.assert_allclose(calibration.frequencies, trained, atol=0.15)
    best = site_of(EVEN, 4000, 6, apart=2).hits().mean()
    assert accuracy(calibration, site_of(EVEN, 4000, 6, trained, 2)) > best - 0.01


@pytest.mark.parametrize("seed", range(10))
def test_the_prevalences_are_validations_where_training_had_the_same(seed):
    val = site_of(SITES[2], 100 * 2 ** (seed % 5), seed, SITES[2], apart=1 + seed / 3)
    assert fit_calibration(val, PLAIN).frequencies == list(np.bincount(val.targets) / len(val))


@pytest.mark.parametrize("rule", ["most_probable", "balanced", "sensitivity"])
def test_labels_that_a_table_lacks_stay_as_they_were(rule):
    decision, usual = DecisionParams(rule=rule), np.geomspace(0.4, 0.05, 17)
    old = fit_calibration(several_labels(0, 800, usual, scale=2), decision)
    site = several_labels(1, 400, usual[::-1], scale=3)
    site.targets[:, 3:] = UNKNOWN
    new = refit(old, site, decision)
    for field in ("scales", "offsets", "frequencies"):
        assert getattr(new, field)[3:] == getattr(old, field)[3:]
    assert new.thresholds.present[3:] == old.thresholds.present[3:]
    assert new.temperature == old.temperature and new.thresholds.referral >= old.thresholds.referral
    np.testing.assert_allclose(new.frequencies[:3], usual[::-1][:3], atol=0.03)
    np.testing.assert_allclose(np.array(new.scales[:3]) / new.temperature, 1 / 3, rtol=0.3)


def test_a_label_of_unknown_prevalence_is_not_shifted():
    val = several_labels(0, 300)
    val.targets[:, 4] = UNKNOWN  # as 0.2.0 left the labels that a site's table lacked
    new = multi.shift_to_prevalences(fit_calibration(val, PLAIN), np.full(5, 0.01))
    assert new.offsets[4] == 0 > new.offsets[0] and new.findings[-1].unshifted == 1


@pytest.fixture
def run(calitune, monkeypatch, tmp_path):
    """`calitune recalibrate` with simulated logits in place of a network and its images."""

    def run(calibration, *arguments, site=None, steps=(), version=Bundle.FORMAT):
        provenance = Provenance(
            **dict.fromkeys(["regime", "backbone", "weights_sha256"], ""),
            **{name: {} for name in ["training", "calibrated_val_nll", "versions"]},
            pretrained=True,
            recalibrations=list(steps),
        )
        bundle = Bundle(
            classes=list("abcd"),
            preprocessing=PREPROCESSING,
            calibration=calibration,
            provenance=provenance,
        )
        write_json(tmp_path / "bundle.json", bundle.model_dump() | {"format": version}, exact=True)
        for name in ("model.json", "weights.safetensors"):
            (tmp_path / name).touch()
        site = site and replace(site, rows=site.rows.assign(content=site.ids))
        read = SimpleNamespace(
            outputs=site, census=SimpleNamespace(findings=[]), scored=Scored(None, None)
        )
        monkeypatch.setattr(recalibration, "open_bundle", lambda _: bundle)
        monkeypatch.setattr(recalibration, "load_engine", lambda _: None)
        monkeypatch.setattr(recalibration, "read_site", lambda *_: read)
        out = tmp_path / f"new{len(list(tmp_path.iterdir()))}"
        said = calitune("recalibrate", tmp_path, *arguments, "--out", out).stdout
        return Bundle.load(out / "bundle.json").calibration, said

    return run


def test_a_bundle_that_0_2_0_recalibrated_without_a_class_loses_nothing(run):
    wrong = TRAINED.replace(frequencies=[1 / 3, 1 / 3, 1 / 3, 1 / 300])
    step = Recalibration(method="labelled", parent_sha256="", data="", images=300, calitune="0.2.0")
    new, said = run(wrong, "--prevalence", "d=25%", steps=[step], version=2)
    assert accuracy(new, CHECK) > BEST - 0.01 and "lost the prevalence of d" in said
    np.testing.assert_allclose(softmax(new.offsets), EVEN, atol=0.01)


@pytest.mark.parametrize("seed", range(2))
def test_sixty_images_give_a_bundle_that_decides_by_an_estimate(run, seed):
    new, said = run(TRAINED, "images", site=site_of(EVEN, 60, seed, apart=3.2))
    assert "targets_estimated" in said and "alidation " not in said
    assert ("makes no mistake" in said) <= bool(re.search(r"accuracy .* 100.0%\n", said))
    check = site_of(EVEN, 4000, 9, apart=3.2)
    decided = ~decide(new, check.task, check.logits).unsure
    assert decided.mean() > 0.5 and check.hits()[decided].mean() > 0.95


def test_a_bundle_that_decides_nothing_is_said_to_with_a_target_that_would(run):
    site = site_of(EVEN, 200, apart=0.8)
    last = run(TRAINED, "images", site=site)[1].splitlines()[-1]
    assert "decides nothing" in last and "missed of each class" in last
    new, said = run(TRAINED, "images", "-S", re.search(r"-S (\S+)`", last)[1], site=site)
    assert new.thresholds.referral and "decides nothing" not in said


@pytest.mark.parametrize("rule", ["most_probable", "balanced"])
def test_a_site_gets_the_policy_that_training_would_fit_to_its_images(rule):
    decision, site = DecisionParams(rule=rule, max_missed={"a": 0.02}), site_of(EVEN, 1000)
    first = fit_calibration(site, decision)
    old = first.replace(thresholds=first.thresholds.replace(ruled_out=None))  # as of 0.3.0
    again, expected = (
        decide(c, CHECK.task, CHECK.logits) for c in (refit(old, site, decision), first)
    )
    assert (again.labels == expected.labels).all() and (
        again.unsure == expected.unsure
    ).mean() > 0.995
    assert (decide(old, CHECK.task, CHECK.logits).unsure == expected.unsure).mean() < 0.99


def test_a_stated_prevalence_lets_no_more_of_a_class_pass():
    old, check = (
        fit_calibration(site_of([0.5] * 2, 1000, apart=2), PLAIN),
        site_of([0.5] * 2, 4000, 1, apart=2),
    )
    new = single.shift_to_prevalences(old, np.array([0.99, 0.01]))
    decisions = decide(new, check.task, check.logits)
    is_wrong = (decisions.labels == 0)[check.targets == 1]
    assert is_wrong.mean() > 0.5 and (is_wrong & ~decisions.unsure[check.targets == 1]).mean() < 0.2
