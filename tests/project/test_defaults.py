"""The backbone of a user who names none. Nothing here downloads the default's weights."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from calitune.network.hub import fetch_weights
from calitune.network.params import DEFAULT_BACKBONE, RESNET_18
from calitune.pipeline.params import load_params
from calitune.project import default_backbone
from calitune.project.init import create_project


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
        return load_params(tmp_path / name / "params.yaml").model.backbone, lines

    return init


def test_init_fetches_the_default_and_then_needs_no_network(hub, init, tmp_path):
    assert init("first") == (DEFAULT_BACKBONE, [])
    [weights] = (tmp_path / "cache").glob("*/snapshots/*/model.safetensors")
    assert weights.read_bytes() == Hub.content and DEFAULT_BACKBONE[5:] in str(weights)
    assert load_params(tmp_path / "first/params.yaml").data.max_auto_size == 128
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
    monkeypatch.setattr(default_backbone, "DEFAULT_BACKBONE", DEFAULT_BACKBONE)
    monkeypatch.setattr(default_backbone, "fetch_weights", lambda name: None)
    overrides = [f"{key}={value}" for key, value in given.items()]
    create_project(tmp_path / "project", write_pictures(tmp_path / "images"), None, overrides)
    assert load_params(tmp_path / "project/params.yaml").model.backbone == RESNET_18
