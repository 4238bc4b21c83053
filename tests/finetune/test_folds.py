"""The fine-tune under cross-validation."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch

from calitune.core import progress
from calitune.core.pool import Pool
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


@pytest.mark.parametrize(("size", "epochs"), [(127, (14, 7)), (128, (10, 5)), (224, (10, 5))])
def test_large_images_get_shorter_runs_under_folds(tiny, size, epochs):
    recipe = resolve(FinetuneParams(), tiny, 200, [], cross_validated=True, size=size)
    assert (recipe.epochs, recipe.fold_epochs) == epochs


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize(("epochs", "frozen"), [(7, 0), (50, 0), (7, 2), (2, 1)])
def test_the_folds_train_as_the_user_said(tiny, pretrained, epochs, frozen):
    tiny.update_card(pretrained=pretrained)
    params = FinetuneParams(epochs=epochs, freeze_stages=frozen)
    recipe = resolve(params, tiny, 240, [], cross_validated=True)
    assert recipe.for_folds() == recipe
    assert (recipe.epochs, recipe.freeze_stages) == (epochs, frozen)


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
