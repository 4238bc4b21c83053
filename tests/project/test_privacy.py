"""The libraries' telemetry is off. The tests read settings, and send nothing."""

import re
import sys

import pytest
from packaging.requirements import Requirement

from calitune.core import paths
from calitune.core.startup import NO_TELEMETRY
from calitune.project import settings

# Each program stops at the end of its start-up, and then asks the libraries.
STARTS = {
    "a command": "from calitune.cli import main; main.app = ask; main.main()",
    "a stage": "from calitune.pipeline.stage import run_stage; run_stage(lambda *_: ask())",
}
ASK = """
import os, sys

def ask():
    assert not {"onnxruntime", "huggingface_hub", "transformers"} & set(sys.modules)
    from dvc import analytics
    from huggingface_hub import constants

    assert constants.HF_HUB_DISABLE_TELEMETRY and not analytics.is_enabled()
    print(os.environ["ORT_DISABLE_TELEMETRY"], os.environ["DISABLE_SAFETENSORS_CONVERSION"])
"""


@pytest.fixture
def defaults(monkeypatch):
    for name in NO_TELEMETRY:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("start", STARTS)
def test_our_processes_turn_telemetry_off_before_the_imports(run, defaults, tmp_path, start):
    (tmp_path / "params.yaml").write_text("seed: 0")
    assert run(tmp_path, sys.executable, "-c", ASK + STARTS[start]) == "1 1\n"


def test_a_host_program_gets_it_off_before_the_imports_unless_it_set_the_variable(
    run, defaults, tmp_path, monkeypatch
):
    assert run(tmp_path, sys.executable, "-c", ASK + "import calitune; ask()") == "1 1\n"
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    assert run(tmp_path, sys.executable, "-c", ASK + "import calitune; ask()") == "0 1\n"


@pytest.mark.parametrize("name", ["pyproject.toml", "serve/pyproject.toml"])
def test_no_install_takes_an_onnx_runtime_that_can_upload_the_classes(name):
    [text] = re.findall(r'"(onnxruntime[^"]*)"', (paths.TEMPLATE / name).read_text())
    allowed = Requirement(text).specifier.filter(["1.28.0", "1.29.1", "1.30.0", "1.31.0"])
    assert list(allowed) == ["1.28.0", "1.31.0"]


def test_dvc_finds_both_of_its_calls_off_in_a_project(run, project, defaults):
    code = (
        "from dvc import analytics, updater; "
        "print(analytics.is_enabled(), updater.Updater('.dvc/tmp').is_enabled())"
    )
    assert run(project, sys.executable, "-c", code) == "False False\n"


@pytest.mark.parametrize("name", settings.FILES)
def test_this_repository_has_the_settings_of_a_project(name):
    complete, _ = settings.FILES[name]
    text = (paths.TEMPLATE / name).read_text()
    assert complete(text) == text != ""


def test_the_users_own_dvc_settings_stay():
    remote = "# Ours\n['remote \"lab\"']\n    url = /mnt/lab\n"
    mine = "[core]\n    Analytics = true\n"
    assert settings.without_analytics(mine + remote) == f"{mine}    check_update = false\n{remote}"
