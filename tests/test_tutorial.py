"""The tutorial's commands run as they stand on its page, and the notebook has the same ones."""

import re
import socket
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from calitune.core import paths
from calitune.core.files import read_json
from calitune.network.hub import fetch_weights
from calitune.network.params import RESNET_18
from tests.pipeline.conftest import Project

DOCS = Path(__file__).parents[1] / "docs"
# It waits for a person. The tutorial's loop takes its place, and test_browser.py drives the page.
BY_HAND = "calitune label"


def commands():
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    lines = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)).splitlines()
    return [line for line in lines if line != BY_HAND]


def test_the_notebook_has_the_same_commands_and_no_output():
    cells = read_json(DOCS / "tutorial.ipynb")["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    lines = [line for cell in code for line in "".join(cell["source"]).splitlines()]
    assert [line.removeprefix("%") for line in lines if line != "%%bash"] == commands()
    assert not any(cell["outputs"] for cell in code)


@pytest.mark.slow
def test_the_tutorial_leads_from_a_folder_to_a_served_model(tmp_path):
    # Offline and with these weights alone, `init` falls back on ResNet-18.
    fetch_weights(RESNET_18)
    cache, weights = tmp_path / "hub", "models--timm--" + RESNET_18.removeprefix("timm:")
    cache.mkdir()
    (cache / weights).symlink_to(Path(HF_HUB_CACHE, weights))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    script = "\n".join(commands()).replace("8000", str(port))
    stop_server = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"

    output = Project(tmp_path).run(
        "bash", "-ec", f"{stop_server}\n{script}", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(cache)
    )

    assert f"model.backbone is {RESNET_18}" in output
    assert read_json(tmp_path / "reader" / paths.SUMMARY)["shipped"]["val"]["accuracy"] > 0.9
    assert "| `finetune.epochs` | 0 | 1 |" in output
    assert '"label":"7"' in output
    assert re.search(r'"status":"ok","model":"m\w+","images":181', output)
