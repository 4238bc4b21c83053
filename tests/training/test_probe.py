import numpy as np
import pytest
import torch
from calitune.dataset.store import Store
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from calitune.training.augment import DRAWS, FLIPS, augment
from calitune.training.probe import INVERSE_PENALTIES, fit_probe, solve_head, survives, try_flips


@pytest.mark.parametrize("classes", [2, 4])
def test_the_head_is_the_exact_solution_with_the_best_validation_loss(classes):
    x, y = make_classification(400, 30, n_informative=8, n_classes=classes, random_state=0)
    x = (5 * x + 3).astype(np.float32)
    head, strength = solve_head(x[:200].copy(), y[:200], x[200:], y[200:])

    standard = (x - x[:200].mean(0)) / x[:200].std(0, ddof=1).mean()
    exact = {
        c: LogisticRegression(C=c, solver="newton-cg", tol=1e-9)
        .fit(standard[:200].astype(float), y[:200])
        .predict_proba(standard[200:])
        for c in INVERSE_PENALTIES
    }
    assert strength == min(exact, key=lambda c: log_loss(y[200:], exact[c]))
    ours = head(torch.from_numpy(x[200:])).softmax(1).detach()
    np.testing.assert_allclose(ours, exact[strength], atol=3e-3)


def test_probing_changes_nothing_in_the_backbone(tiny, digits):
    before = {name: value.clone() for name, value in tiny.backbone.state_dict().items()}
    fit_probe(tiny.train(), *digits)
    torch.testing.assert_close(tiny.backbone.state_dict(), before, atol=0, rtol=0)


def test_digits_are_not_flipped(probe, digits):
    assert try_flips(probe, digits[1]).safe == []


@pytest.mark.parametrize(("axis", "safe"), [(None, list(FLIPS)), (1, ["mirror"])])
def test_flips_that_keep_the_label_are_kept(tiny, axis, safe):
    """The classes differ in brightness: all over, or in which of top and bottom is brighter."""
    random = np.random.default_rng(0)
    labels = np.arange(200) % 2
    pattern = np.ones(32) if axis is None else np.repeat([1, -1], 16)
    signal = 60 * (2 * labels - 1)[:, None, None, None] * pattern[:, None, None]
    images = np.uint8(random.integers(100, 156, (200, 32, 32, 3)) + signal)
    train, val = (Store(images[s], labels[s], labels[s]) for s in (slice(100), slice(100, None)))
    fit_probe(tiny, train, val)
    assert try_flips(tiny, val).safe == safe


def test_one_ruined_class_among_many_rules_a_flip_out():
    labels = np.arange(300) % 30
    right = np.ones(300, bool)
    assert not survives(right, labels != 7, labels)
    assert survives(right, np.arange(300) >= 10, labels)


def test_augmentation_flips_and_shifts_each_picture_by_its_own_draws():
    picture = torch.arange(16, dtype=torch.uint8).view(1, 4, 4, 1)
    draws = torch.full((3, DRAWS), 0.5)
    draws[1, :3] = 0  # every flip that is allowed
    draws[2, -2:] = torch.tensor([0.99, 0.0])  # the largest shift, down and to the left
    same, mirrored, shifted = augment(picture.repeat(3, 1, 1, 1), draws, ["mirror"], 0.25)[..., 0]
    plain = picture[0, :, :, 0].numpy()
    np.testing.assert_array_equal(same, plain)
    np.testing.assert_array_equal(mirrored, plain[:, ::-1])
    np.testing.assert_array_equal(shifted, np.pad(plain, 1, "edge")[2:, :4])
