"""Bundles of a tiny, real model of the digits, made by the calls that the stages make."""

import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from calitune.bundle import write_bundle
from calitune.cli.main import app
from calitune.core.dataset import Preprocessing
from calitune.decisions.fitting import fit_calibration
from calitune.decisions.params import DecisionParams

PREPROCESSING = Preprocessing(size=32, fit="squash")


@pytest.fixture(scope="session")
def calitune():
    return lambda *arguments: CliRunner().invoke(
        app, [*map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "200"}
    )


@pytest.fixture(scope="session")
def make_bundle(tmp_path_factory, _traced_once):
    from calitune.network.feature_cache import apply_model

    def make_bundle(model, pool, preprocessing=PREPROCESSING, val=None, **decision):
        folder = tmp_path_factory.mktemp("made")
        model.save(folder / "model")
        outputs, features = apply_model(model, pool.split)
        calibration = fit_calibration(
            val or outputs.take(pool.validation), DecisionParams(**decision)
        )
        arguments = "probe", {"probe": calibration}, preprocessing, pool, features
        write_bundle(folder / "bundle", folder / "model", *arguments)
        return folder / "bundle"

    return make_bundle


@pytest.fixture(scope="session")
def made(make_bundle, _tiny, pool):
    """Tests must not change it."""
    return make_bundle(_tiny, pool, rule="balanced", target_accuracy=0.85, unfamiliar_share=0.05)


@pytest.fixture
def bundle(made, tmp_path):
    return shutil.copytree(made, tmp_path / "bundle")


@pytest.fixture(scope="session")
def graph(made):
    from calitune.deployment.export import export_onnx

    export_onnx(made, made.parent / "model.onnx")
    return made.parent / "model.onnx"


@pytest.fixture(scope="session")
def noise():
    return np.random.default_rng(1).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """400 digits that the model has not seen, in class folders."""
    from sklearn.datasets import load_digits

    folder, loaded = tmp_path_factory.mktemp("site"), load_digits()
    for row in np.random.default_rng(0).permutation(len(loaded.target))[-400:]:
        (folder / str(loaded.target[row])).mkdir(exist_ok=True)
        picture = Image.fromarray(np.uint8(loaded.images[row] * 15))
        picture.save(folder / f"{loaded.target[row]}/{row}.png")
    return folder


@pytest.fixture(scope="session")
def pictures_of():
    """Small 8-bit files as a graph takes them, without calitune's own readers."""

    def picture(path):
        return Image.open(path).convert("RGB").resize((32, 32), Image.Resampling.BICUBIC)

    return lambda paths: np.stack([picture(path) for path in paths])


@pytest.fixture(scope="session")
def _traced_once():
    """Tracing takes seconds, and many bundles here share a backbone."""
    from calitune.deployment import export, int8
    from calitune.network.classifier import serialise

    trace, networks = export.trace_network, {}

    def remembered(model, bundle):
        card, weights = model.card, serialise(model.backbone.state_dict())
        key = weights, *card.taps, card.pooling, model.size, bundle.preprocessing.size
        if key not in networks:
            networks[key] = trace(model, bundle)
        return networks[key]

    with pytest.MonkeyPatch.context() as patch:
        for module in (export, int8):
            patch.setattr(module, "trace_network", remembered)
        yield
