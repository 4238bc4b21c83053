"""What only a real card can show. Without one, these tests are skipped."""

import copy

import numpy as np
import pytest
import torch

from calitune.finetune import loop
from calitune.finetune.checkpoint import Checkpoint
from calitune.network.feature_cache import apply_model

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")


@pytest.fixture
def train(tiny, pool, recipe_for, monkeypatch):
    monkeypatch.setenv("CALITUNE_DEVICE", DEVICE)
    tiny.place()

    def train(checkpoint=None, **settings):
        recipe = recipe_for(tiny, epochs=3, flips="none", shift=0.1, **settings)
        return loop.train(tiny, recipe, pool, 0, checkpoint)

    return train


def changed(before, after):
    old, new = before.state_dict(), after.state_dict()
    return {name for name in old.keys() & new.keys() if not torch.equal(old[name], new[name])}


@pytest.mark.parametrize("policy", ["train", "frozen_stats", "frozen", "groupnorm"])
def test_each_batchnorm_policy_learns_and_repeats_bit_for_bit(train, tiny, policy):
    first, second = train(bn_policy=policy), train(bn_policy=policy)
    assert first.model.device.type == DEVICE
    assert first.done.history[-1].val_accuracy > 0.5
    moved = changed(tiny, first.model)
    assert moved and any("running_mean" in name for name in moved) == (policy == "train")
    assert not changed(first.model, second.model)


def test_a_resumed_run_ends_as_an_unbroken_one(train, tmp_path):
    class Interrupted(Checkpoint):
        def save(self, tensors, done):
            super().save(tensors, done)
            if done.epochs == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(Interrupted(tmp_path / "state"))
    assert not changed(train(Interrupted(tmp_path / "state")).model, train().model)


def test_probabilities_agree_with_the_cpu(probe, digits, monkeypatch):
    on_cpu, _ = apply_model(probe.model, digits[1])
    monkeypatch.setenv("CALITUNE_DEVICE", DEVICE)
    model = copy.deepcopy(probe.model).place()
    assert model.device.type == DEVICE
    on_card, _ = apply_model(model, digits[1])
    probabilities = on_cpu.task.probabilities
    np.testing.assert_allclose(
        probabilities(on_card.logits), probabilities(on_cpu.logits), atol=1e-4
    )
