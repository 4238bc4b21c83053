"""Small real models and data sets. Fixtures import torch themselves, since many tests need none."""

import copy
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from PIL import Image

from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.pool import Pool
from calitune.core.split import Split
from calitune.core.startup import begin_process
from calitune.finetune.params import FinetuneParams
from calitune.network.params import RESNET_18, ModelParams

# One thread each, since two workers share the machine.
os.environ.update(CALITUNE_DEVICE="cpu", OMP_NUM_THREADS="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
begin_process()

pytest_plugins = ["tests.bundles"]

SIDE = 32


@pytest.fixture(scope="session", autouse=True)
def _on_resnet_18():
    """In this process, `init` and `fit` take ResNet-18. A program that a test starts names it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("calitune.project.defaults.DEFAULT_BACKBONE", RESNET_18)
        yield


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("no Chromium on PATH; on Debian, run `apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def digits():
    """Training and validation splits of handwritten digits, in three folds."""
    from sklearn.datasets import load_digits

    loaded = load_digits()

    def split(rows):
        grey = [Image.fromarray(np.uint8(image * 15)) for image in loaded.images[rows]]
        pictures = [g.resize((SIDE, SIDE), Image.Resampling.BICUBIC).convert("RGB") for g in grey]
        about = pd.DataFrame({"id": rows.astype(str), "fold": np.arange(len(rows)) % 3})
        return Split(np.stack(pictures), loaded.target[rows], about)

    order = np.random.default_rng(0).permutation(len(loaded.target))
    return split(order[:320]), split(order[320:520])


@pytest.fixture(scope="session")
def pool(digits):
    return Pool.of(*digits)


@pytest.fixture(scope="session")
def create():
    """Build a classifier of ten classes, by default a tiny random ResNet."""
    from calitune.network.classifier import Classifier

    def create(backbone="timm:test_resnet", weights="random", size=SIDE):
        preprocessing = Preprocessing(size=size, fit="squash")
        info = DatasetInfo(classes=list("0123456789"), preprocessing=preprocessing)
        return Classifier.create(ModelParams(backbone=backbone, weights=weights), info, seed=0)

    return create


@pytest.fixture(scope="session")
def probe(create, pool):
    """The pretrained ResNet-18 with a head on its last stage. Tests must not change it."""
    from calitune.probe.probe import train_probe

    return train_probe(create(RESNET_18, "pretrained").place(), pool, "last")


@pytest.fixture(scope="session")
def _tiny(create, digits, pool):
    import torch

    from calitune.finetune.batchnorm import estimate_statistics
    from calitune.network.device import seeded
    from calitune.network.norms import batch_norms
    from calitune.probe.probe import train_probe

    model = create()
    norms = list(batch_norms(model).values())
    with seeded(0):
        for norm in norms:
            torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
    estimate_statistics(model, norms, torch.from_numpy(digits[0].images))
    model.update_card(pretrained=True)
    return train_probe(model, pool, "last").model


@pytest.fixture
def tiny(_tiny):
    """A tiny ResNet that passes for pretrained: its statistics fit the digits, as does its head."""
    return copy.deepcopy(_tiny)


@pytest.fixture(scope="session")
def recipe_for():
    from calitune.finetune.recipe import resolve

    def recipe_for(model, images=320, **settings):
        return resolve(FinetuneParams(**settings), model, images, safe_flips=[])

    return recipe_for
