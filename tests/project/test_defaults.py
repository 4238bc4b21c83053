"""The backbone and size of a user who names none. Nothing here downloads the default's weights."""

import hashlib
import io
import sys
import threading
from contextlib import chdir
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image

from calitune.core.params import with_values
from calitune.dataset.params import DataParams
from calitune.network.hub import fetch_weights
from calitune.network.params import DEFAULT_BACKBONE, RESNET_18
from calitune.pipeline.params import load_params, parse_params
from calitune.planning.workload import guess_workload
from calitune.project import defaults
from calitune.project.init import create_project


def params_of(project):
    with chdir(project):
        return load_params(Path("params.yaml"))


class Hub(BaseHTTPRequestHandler):
    """Answers for any file with the server's status."""

    content = b"weights"

    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
        self.send_header("Content-Length", str(len(self.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """For the programs that a test starts: a Hugging Face Hub of its own, and an empty cache."""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.status, server.requests = 200, []
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.fixture
def init(run, write_pictures, tmp_path):
    images = write_pictures(tmp_path / "images")

    def init(name):
        said = run(tmp_path, "calitune", "init", name, "--data", images)
        lines = [line for line in said.splitlines() if "timm:" in line]
        return params_of(tmp_path / name).model.backbone, lines

    return init


def test_init_fetches_the_default_and_then_needs_no_network(hub, init, tmp_path):
    assert init("first") == (DEFAULT_BACKBONE, [])
    [weights] = (tmp_path / "cache").glob("*/snapshots/*/model.safetensors")
    assert weights.read_bytes() == Hub.content and DEFAULT_BACKBONE[5:] in str(weights)
    assert params_of(tmp_path / "first").data.image_size == 64
    hub.status = 503
    assert init("second") == (DEFAULT_BACKBONE, [])


def test_init_asks_a_failing_hub_once_and_takes_resnet_18(hub, init):
    hub.status = 503
    backbone, [line] = init("project")
    assert backbone == RESNET_18 and RESNET_18 in line and DEFAULT_BACKBONE in line
    assert sum("model.safetensors" in path for _, path in hub.requests) == 1


@pytest.mark.slow
def test_fit_offline_trains_resnet_18_and_says_so(run, digits, tmp_path, monkeypatch):
    fetch_weights(RESNET_18)
    only = "models--" + RESNET_18.replace(":", "--")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / only).symlink_to(Path(constants.HF_HUB_CACHE, only))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    np.savez(tmp_path / "a.npz", images=digits[0].images[:90], labels=digits[0].targets[:90] % 2)
    program = (
        "import calitune, sys; sys.stderr = sys.stdout; "
        "print(calitune.fit('a.npz', 'out', {'finetune.epochs': 0, 'data.folds': 0}).params)"
    )
    said = run(tmp_path, sys.executable, "-c", program)
    assert f"'model.backbone': '{RESNET_18}'" in said.splitlines()[-1]
    assert said.count(f"{DEFAULT_BACKBONE} could not be fetched") == 1


@pytest.mark.parametrize(
    "given",
    [
        {"model.weights": "random"},
        {"model.weights": "weights/mine.pth"},
        {"model.revision": "v1"},
        {"model.backbone": RESNET_18},
        {"data.image_size": 28},
    ],
    ids=str,
)
def test_settings_that_were_written_for_resnet_18_keep_it(
    given, write_pictures, tmp_path, monkeypatch
):
    monkeypatch.setattr(defaults, "DEFAULT_BACKBONE", DEFAULT_BACKBONE)
    monkeypatch.setattr(defaults, "fetch_weights", lambda name: None)
    overrides = [f"{key}={value}" for key, value in given.items()]
    create_project(tmp_path / "project", write_pictures(tmp_path / "images"), None, overrides)
    assert params_of(tmp_path / "project").model.backbone == RESNET_18


@pytest.fixture
def size_for(tmp_path):
    """The size for a folder with so many black images of each height and width."""

    def size_for(counts, given=None, folder="source"):
        for (height, width), count in counts.items():
            Image.new("L", (width, height)).save(content := io.BytesIO(), "PNG")
            for number in range(count):
                path = tmp_path / folder / "ab"[number % 2] / f"{height}-{width}-{number}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.getvalue())
        values = {"data.source": str(tmp_path / folder.partition("/")[0]), **(given or {})}
        chosen, _ = defaults.choose_size(parse_params(with_values({}, values)), list(values))
        return chosen.get("data.image_size")

    return size_for


@pytest.mark.parametrize(
    ("counts", "given", "size"),
    [
        ({(1260, 500): 20}, {}, [320, 128]),
        ({(1260, 500): 20}, {"data.max_auto_size": 128}, [160, 64]),
        ({(1260, 500): 20}, {"data.keep_shape": False}, 224),
        ({(1260, 500): 20}, {"data.image_size": "auto"}, None),
        ({(300, 400): 10, (400, 300): 10}, {}, 224),
        ({(64, 2048): 20}, {}, [32, 1024]),
        ({(32, 32): 20}, {}, 96),
    ],
    ids=str,
)
def test_the_size_follows_the_images_and_what_the_user_set(size_for, counts, given, size):
    assert size_for(counts, given) == size


def test_a_gpu_gets_a_larger_size(size_for, monkeypatch):
    monkeypatch.setattr(defaults, "_device", lambda: "cuda")
    assert size_for({(32, 32): 20}) == 224


def test_held_out_images_have_no_say_in_the_size(size_for, monkeypatch):
    monkeypatch.setattr(defaults, "USUAL_WORK", 2e7)
    alone = size_for({(200, 400): 20}, folder="source/train")
    assert 32 < alone[0] < 144
    assert size_for({(90, 30): 200}, folder="source/test") == alone


def test_unlabelled_images_are_taken_to_get_a_few_hundred_labels(tmp_path):
    for number in range(400):
        Image.new("L", (8, 4)).save(tmp_path / f"{number}.png")
    load = guess_workload(DataParams(source=str(tmp_path), unlabelled=str(tmp_path)))
    assert (load.images + load.others, load.folds, load.own) == (300, 3, (4, 8))
