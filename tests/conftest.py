"""Small real models and data sets. Fixtures import torch themselves, since many tests need none."""

import copy
import os

import numpy as np
import pytest
from calitune.dataset.store import DatasetInfo, Preprocessing, Store
from hypothesis import settings
from PIL import Image
from sklearn.datasets import load_digits

from calitune.params.finetune import FinetuneParams
from calitune.params.model import ModelParams

# One thread each, since two workers share the machine.
os.environ.update(DVC_NO_ANALYTICS="1", CALITUNE_DEVICE="cpu", OMP_NUM_THREADS="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SIDE = 32


@pytest.fixture(scope="session")
def digits():
    """Training and validation stores of handwritten digits."""
    loaded = load_digits()

    def store(rows):
        grey = [Image.fromarray(np.uint8(image * 15)) for image in loaded.images[rows]]
        pictures = [g.resize((SIDE, SIDE), Image.Resampling.BICUBIC).convert("RGB") for g in grey]
        return Store(np.stack(pictures), loaded.target[rows], rows.astype(str))

    order = np.random.default_rng(0).permutation(len(loaded.target))
    return store(order[:320]), store(order[320:520])


@pytest.fixture(scope="session")
def create():
    """Build a classifier of ten classes, by default a tiny random ResNet."""
    from calitune.network.classifier import Classifier

    def create(backbone="timm:test_resnet", weights="random", size=SIDE):
        info = DatasetInfo(list("0123456789"), Preprocessing(size, "squash"))
        return Classifier.create(ModelParams(backbone=backbone, weights=weights), info, seed=0)

    return create


@pytest.fixture(scope="session")
def probe(create, digits):
    """The default, pretrained backbone with a solved head. Tests must not change it."""
    from calitune.network.device import place, tune_process
    from calitune.training.probe import fit_probe

    tune_process()
    model = place(create(ModelParams().backbone, "pretrained"))
    fit_probe(model, *digits)
    return model


@pytest.fixture(scope="session")
def _tiny(create, digits):
    import torch

    from calitune.network.norms import batch_norms
    from calitune.training.probe import fit_probe

    model = create()
    for norm in batch_norms(model).values():
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
        norm.momentum, norm.training = 1.0, True
    model.features(torch.from_numpy(digits[0].images))
    for norm in batch_norms(model).values():
        norm.momentum = 0.1
    model.describe(pretrained=True)
    fit_probe(model.eval(), *digits)
    return model


@pytest.fixture
def tiny(_tiny):
    """A tiny ResNet that passes for pretrained: its statistics fit the digits, as does its head."""
    return copy.deepcopy(_tiny)


@pytest.fixture(scope="session")
def recipe_for():
    from calitune.training.recipe import resolve

    def recipe_for(model, images=320, **settings):
        return resolve(FinetuneParams(**settings), model, images, safe_flips=[])

    return recipe_for
