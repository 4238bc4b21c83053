"""Killed runs, and runs over several processes."""

import subprocess
import time
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

WEIGHTS = "models/finetune/model/weights.safetensors"
STAGE = ["python", "-m", "stages.finetune"]
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", *STAGE[1:]]


def kill_after_an_epoch(project, *command):
    process = subprocess.Popen(
        command, cwd=project.root, env=project.environment(), start_new_session=True
    )
    deadline = time.monotonic() + 300
    while not list(project.root.glob(".checkpoints/[!.]*.safetensors")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    children = psutil.Process(process.pid).children(recursive=True)
    # The launcher goes first. DVC answers a stage's death by rewriting its lock file, and a kill
    # in the middle of that leaves the file empty.
    process.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):  # a worker may end when its peer does
            child.kill()
    process.wait()


def test_a_killed_fine_tune_goes_on_and_ends_with_the_same_weights(project):
    project.set("finetune.epochs=8", "finetune.head=mlp")
    project.run(*STAGE)
    unbroken = project.bytes(WEIGHTS)
    kill_after_an_epoch(project, "dvc", "repro", "finetune")
    assert not (project.root / WEIGHTS).exists()
    _, output = project.dvc("repro", "finetune")
    assert "Resuming after epoch" in output and "epoch 1/8" not in output
    assert project.bytes(WEIGHTS) == unbroken
    assert not list(project.root.glob(".checkpoints/*.safetensors"))


def test_two_processes_resume_and_match_one(project):
    # Uneven shares of each batch, and a wrapper that has to follow the unfreezing.
    settings = ["bn_policy=frozen_stats", "batch_size=15", "unfreeze=progressive", "optimizer=sgd"]
    project.set("finetune.epochs=6", "finetune.base_lr=0.01", *(f"finetune.{s}" for s in settings))
    project.run(*STAGE)
    alone = {name: value.clone() for name, value in load_file(project.root / WEIGHTS).items()}
    history = project.json("models/finetune/history.json")
    (project.root / WEIGHTS).unlink()

    kill_after_an_epoch(project, *TORCHRUN)
    output = project.run(*TORCHRUN)
    assert output.count("Resuming after epoch") == output.count("epoch 6/6") == 1
    torch.testing.assert_close(load_file(project.root / WEIGHTS), alone, atol=1e-4, rtol=1e-3)
    assert project.json("models/finetune/history.json")[-1] == pytest.approx(history[-1], abs=1e-3)
