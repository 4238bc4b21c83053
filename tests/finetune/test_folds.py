"""The fine-tune under cross-validation."""

import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch

from calitune.core import progress
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.split import numbered_rows
from calitune.core.task import SingleLabel
from calitune.finetune.changes import measure_changes
from calitune.finetune.loop import train
from calitune.finetune.params import FinetuneParams
from calitune.finetune.recipe import resolve
from calitune.finetune.run import choose_recipe, finetune
from calitune.probe.probe import train_probe

pytestmark = pytest.mark.slow

PARAMS = FinetuneParams(epochs=2, head="mlp", flips="none")


@pytest.fixture(scope="module")
def folded_pool(digits):
    return Pool.of(digits[0].sample(80), digits[1].sample(40), cross_validate=True)


@pytest.fixture(scope="module")
def folded_probe(_tiny, folded_pool):
    return train_probe(_tiny, folded_pool, "all")


@pytest.fixture(scope="module")
def unbroken(folded_probe, folded_pool):
    return finetune(
        folded_probe, folded_pool, choose_recipe(folded_probe, folded_pool, PARAMS), seed=0
    )


def test_every_row_is_validated_once_and_the_last_run_trains_on_all(unbroken, folded_pool):
    assert (unbroken.val.ids == folded_pool.split.ids).all() and "fold" in unbroken.val.rows
    assert unbroken.cost.images_seen == 2 * (2 * 120 + 120)  # three folds train on each row twice
    assert unbroken.history[-1].val_accuracy == pytest.approx(unbroken.val.hits().mean())
    assert unbroken.history[-1].val_loss == pytest.approx(unbroken.val.nll().mean())


def test_each_fold_keeps_its_own_models_features(unbroken):
    first, second, _ = unbroken.fold_features
    assert first.shape == unbroken.features.shape
    assert not np.allclose(first, second) and not np.allclose(first, unbroken.features)


def test_a_folds_own_labels_do_not_reach_its_logits(folded_probe, folded_pool, unbroken):
    own = folded_pool.folds[0].validation
    targets = folded_pool.split.targets.copy()
    targets[own] = (targets[own] + 1) % 10
    relabelled = replace(folded_pool, split=replace(folded_pool.split, targets=targets))
    # The probe's head saw the true labels, so spoil it too: no fold may start from it.
    spoilt = replace(folded_probe, model=folded_probe.model.rebuilt())
    spoilt.model.standardise = folded_probe.model.standardise
    logits = finetune(
        spoilt, relabelled, choose_recipe(spoilt, relabelled, PARAMS), seed=0
    ).val.logits
    same = (logits == unbroken.val.logits).all(axis=1)
    assert np.flatnonzero(same).tolist() == own.tolist()


@pytest.mark.parametrize(
    ("stop_at", "resumed"),
    [("fold 2 of 3, epoch 1", ["fold 1 of 3"]), ("epoch 1", ["fold 3 of 3", "epoch 1 of 2"])],
)
def test_a_run_that_was_cut_off_keeps_its_finished_folds(
    folded_probe, folded_pool, unbroken, tmp_path, stop_at, resumed
):
    class Interrupting(io.StringIO):
        def write(self, text):
            if text.startswith(stop_at):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), progress.shown(Interrupting()):
        finetune(
            folded_probe, folded_pool, choose_recipe(folded_probe, folded_pool, PARAMS), 0, tmp_path
        )
    with progress.shown(said := io.StringIO()):
        again = finetune(
            folded_probe, folded_pool, choose_recipe(folded_probe, folded_pool, PARAMS), 0, tmp_path
        )

    assert all(f"Resuming after {what}." in said.getvalue() for what in resumed)
    assert "fold 1 of 3, epoch" not in said.getvalue()
    assert (again.val.logits == unbroken.val.logits).all() and again.history == unbroken.history
    torch.testing.assert_close(
        again.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0
    )
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize(("size", "epochs"), [(127, 14), (128, 10), (224, 10), ((320, 64), 10)])
def test_large_images_get_shorter_runs_under_folds(create, size, epochs):
    model = create(size=size)
    model.update_card(pretrained=True)
    assert resolve(FinetuneParams(), model, 200, [], cross_validated=True).epochs == epochs


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize(("epochs", "frozen"), [("auto", 0), (50, 0), (7, 2), (2, 1)])
def test_the_folds_train_exactly_as_the_shipped_model(
    folded_probe, folded_pool, monkeypatch, pretrained, epochs, frozen
):
    probe = replace(folded_probe, model=copy.deepcopy(folded_probe.model))
    probe.model.update_card(pretrained=pretrained)
    params = FinetuneParams(epochs=epochs, freeze_stages=frozen, flips="none")
    recipe, used = choose_recipe(probe, folded_pool, params), []

    def without_training(model, recipe, *arguments, **options):
        used.append(recipe)
        return train(model, recipe.model_copy(update={"epochs": 0}), *arguments, **options)

    monkeypatch.setattr("calitune.finetune.run.train", without_training)
    finetune(probe, folded_pool, recipe, seed=0)
    assert used == [recipe] * 4
    assert epochs in ("auto", recipe.epochs) and recipe.freeze_stages == frozen


@pytest.mark.parametrize(
    ("rare", "missed", "is_short"), [(30, 0, True), (30, 6, False), (10, 0, False)]
)
def test_auto_is_short_only_where_the_probe_is_shown_to_find_every_class(
    folded_probe, folded_pool, rare, missed, is_short
):
    """Six misses are 2% of the images, and a fifth of the rare class."""
    targets = np.repeat([1, 0], [rare, 300 - rare])
    given = np.where(np.arange(300) < missed, 0, targets)
    val = Outputs(np.eye(2)[given], targets, numbered_rows(300), SingleLabel(("good", "defect")))
    recipe = choose_recipe(
        replace(folded_probe, val=val), folded_pool, FinetuneParams(flips="none")
    )
    assert (recipe.epochs, recipe.freeze_stages) == (3 if is_short else 14, 0)
    assert recipe.label_smoothing == (0 if is_short else 0.1)


@pytest.mark.parametrize(
    ("given", "epochs", "smoothing"),
    [
        ({"label_smoothing": 0.1}, 14, 0.1),
        ({"label_smoothing": 0}, 3, 0),
        ({"head_init": "random"}, 14, 0.1),
        ({"epochs": 2}, 2, 0),
        ({"epochs": 20}, 20, 0.1),
    ],
)
def test_auto_never_pairs_a_short_run_from_a_good_probe_with_smoothed_labels(
    folded_probe, given, epochs, smoothing
):
    recipe = resolve(FinetuneParams(**given), folded_probe.model, 120, [], True, True)
    assert (recipe.epochs, recipe.label_smoothing) == (epochs, smoothing)


def test_the_diagnosis_takes_a_short_runs_lower_learning_rate_for_the_default(
    folded_probe, folded_pool
):
    recipe = resolve(FinetuneParams(), folded_probe.model, 120, [], True, little_to_gain=True)
    tuned = finetune(folded_probe, folded_pool, recipe, seed=0)
    default = measure_changes(folded_probe.model, tuned, folded_pool).default_recipe
    assert default["base_lr"] == recipe.base_lr


def test_runs_that_freeze_differently_do_not_tie_on_validation(_tiny, digits):
    few = Pool.of(digits[0].take(np.arange(18)), digits[1].take(np.arange(6)), cross_validate=True)
    probe = train_probe(_tiny, few, "last")
    runs = [
        finetune(
            probe,
            few,
            choose_recipe(probe, few, FinetuneParams(freeze_stages=frozen, flips="none")),
            seed=0,
        )
        for frozen in (0, 1, 2)
    ]
    assert len({run.val.logits.tobytes() for run in runs}) == 3
