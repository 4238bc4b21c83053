"""Tall pictures with a small mark, from their files to every way of predicting."""

import io
import re
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from calitune import Predictor, fit
from calitune.checks.resolution import about_resolution
from calitune.core import paths
from calitune.core.params import with_values
from calitune.core.shape import Shape
from calitune.core.workspace import Workspace
from calitune.network.classifier import Classifier
from calitune.network.overlays import Heatmaps
from calitune.pipeline.params import parse_params
from calitune.pipeline.stage import main_of, stage_names
from calitune.prediction.predictor import load_engine
from calitune.prediction.server.app import create_app
from calitune.prediction.server.limits import Limits
from tests.prediction.server.clients import running

OWN, SEEN = Shape(60, 24), Shape(80, 32)
TINY = {"model.backbone": "timm:test_resnet", "model.weights": "random", "data.unlabelled": None}


def parts(count, seed):
    """Grey noise. Every other picture has a yellow mark of 6 × 6 px, whose (x, y) is returned."""
    random = np.random.default_rng(seed)
    images = random.integers(60, 140, (count, *OWN, 1), np.uint8).repeat(3, axis=3)
    corners = random.integers(np.subtract(OWN, 6), size=(count // 2, 2))
    for image, (top, left) in zip(images[1::2], corners, strict=True):
        image[top : top + 6, left : left + 6] = (255, 255, 0)
    return images, corners[:, ::-1] + 3


NEW, MARKS = parts(20, seed=1)


def probabilities(predictions):
    return np.array([list(each.probabilities.values()) for each in predictions])


@pytest.fixture(scope="module")
def _project(tmp_path_factory):
    root = tmp_path_factory.mktemp("tall")
    for number, pixels in enumerate(parts(100, seed=0)[0]):
        path = root / "images" / ("clean", "marked")[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    settings = {
        "data": {"source": "images", "image_size": list(SEEN)},
        "model": {"features": "all", "pooling": "mean_max"},
        "finetune": {
            "epochs": 6,
            "batch_size": 8,
            "flips": "all",
            "augment": ["RandomAutocontrast"],
        },
    }
    params = parse_params(with_values(settings, TINY))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        paths.PARAMS.write_text("seed: 0")
        for stage in stage_names():
            main_of(stage)(params, Workspace(root, is_project=False, corrections=None))
    return root


@pytest.fixture
def project(_project, monkeypatch):
    monkeypatch.chdir(_project)


@pytest.mark.slow
def test_pictures_are_stored_as_they_came_and_trained_on_enlarged(project):
    assert Workspace().pool().split.images[0].shape == (*OWN, 3)
    for regime in ("probe", "finetune"):
        model = Classifier.load(paths.model(regime))
        assert model.normalised(torch.from_numpy(NEW)).shape == (20, 3, *SEEN)
        assert Workspace().logits(regime, "val").hits().mean() > 0.8
    assert [p.label for p in Predictor(paths.BUNDLE).predict(NEW)] == ["clean", "marked"] * 10


def test_the_model_enlarges_a_picture_as_pillow_would(create):
    model = create(size=SEEN)
    enlarged = [Image.fromarray(each).resize(SEEN[::-1], Image.Resampling.BICUBIC) for each in NEW]
    ours, theirs = (model.normalised(torch.from_numpy(np.stack(each))) for each in (NEW, enlarged))
    # The two libraries' cubic kernels differ a little.
    assert (ours - theirs).std() < 0.1 * theirs.std()


@pytest.mark.slow
def test_a_heatmap_has_the_files_shape_and_gives_the_marks_place_in_it(project):
    larger = NEW[1::2].repeat(3, axis=1).repeat(2, axis=2)
    predictions = list(Predictor(paths.BUNDLE).predict(larger, heatmaps=True))
    errors = np.array([p.hottest for p in predictions]) / (2, 3) - MARKS
    assert (np.abs(errors).max(axis=1) <= 6).mean() >= 0.9
    height, width, _ = predictions[0].heatmap.shape
    assert height / width == pytest.approx(180 / 48, rel=0.01)
    _, height, width = Heatmaps.load(paths.heatmaps("finetune")).heat.shape
    assert height / width == pytest.approx(2.5, rel=0.02)


@pytest.mark.slow
def test_the_graph_enlarges_as_torch_does_and_is_served(project, calitune, tmp_path):
    calitune("export", paths.BUNDLE, graph := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(graph)
    assert session.get_inputs()[0].shape[1:] == [*OWN, 3]
    expected = probabilities(Predictor(paths.BUNDLE).predict(NEW))
    np.testing.assert_allclose(session.run(None, {"images": NEW})[0], expected, atol=1e-4)

    Image.fromarray(NEW[1]).save(file := io.BytesIO(), "PNG")
    for model in (paths.BUNDLE, graph):
        with running(create_app(load_engine(model), Limits(), None, lambda line: None)) as client:
            answer = client.post("/predict", files=[("files", ("a.png", file.getvalue()))]).json()
        [served] = answer
        assert list(served["probabilities"].values()) == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.slow
def test_int8_takes_the_rectangle(project, calitune, tmp_path):
    calitune("export", paths.BUNDLE, graph := tmp_path / "int8.onnx", "--int8")
    assert onnx.TensorProto.INT8 in {each.data_type for each in onnx.load(graph).graph.initializer}
    assert [p.label for p in Predictor(graph).predict(NEW)] == ["clean", "marked"] * 10


@pytest.mark.slow
def test_strips_that_were_shrunk_past_their_crack_get_a_larger_size_as_advice(tmp_path):
    random = np.random.default_rng(0)
    strips, labels = random.integers(60, 200, (60, 32, 1024), np.uint8), np.arange(60) % 2
    strips[labels == 1, :, random.integers(1024, size=30)] = 110
    np.savez(tmp_path / "a.npz", images=strips, labels=labels)
    result = fit(
        tmp_path / "a.npz", tmp_path / "out", TINY | {"data.image_size": 32, "finetune.epochs": 0}
    )
    [finding] = [each for each in result.findings if each.code == "images_shrunk"]
    assert re.search(r"data\.image_size\W+32, ?128\]", finding.message)
    assert "image_size" in result.answer


@pytest.mark.parametrize(
    ("own", "size", "accuracy", "advised"),
    [
        ((1260, 500), (128, 128), 0.6, [400, 160]),
        ((64, 2048), (64, 64), 0.5, [32, 512]),
        ((64, 2048), (32, 1024), 0.5, [64, 2048]),
        ((1260, 500), (128, 128), 0.9, None),
        ((150, 150), (128, 128), 0.6, None),
        ((32, 32), (96, 96), 0.6, None),
    ],
)
def test_a_larger_size_is_advised_only_to_a_poor_model_of_much_shrunk_images(
    own, size, accuracy, advised
):
    scores = SimpleNamespace(val=SimpleNamespace(balanced_accuracy=accuracy))
    evaluation = SimpleNamespace(bundled="finetune", regimes={"finetune": scores})
    census = SimpleNamespace(own_size=Shape(*own), image_size=Shape(*size))
    advice = [each.advice["data.image_size"] for each in about_resolution(evaluation, census)]
    assert advice == ([advised] if advised else [])
