"""The frame around every stage's script, for `dvc repro` and `calitune.fit` alike."""

import filecmp
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from calitune.checks.stored import Diagnosis
from calitune.core import paths, progress
from calitune.core.card import Cost, Epoch
from calitune.core.errors import CalituneError, plain_errors
from calitune.core.files import copy
from calitune.core.records import read, write
from calitune.core.workspace import Workspace
from calitune.finetune.stored import Changes
from calitune.pipeline.foresight import too_few_for_referral
from calitune.pipeline.params import Params, load_params

Main = Callable[..., None]  # a script's main(params, workspace, *arguments)
PathOf = Callable[[str], Path]  # from a regime to its file or folder


def run_stage(main: Main) -> None:
    """Run a script as a program, in the project that is the working directory.

    All of params.yaml is checked, not the stage's part alone, so the first stage to run
    reports a bad value before anything trains.
    """
    with plain_errors(), progress.shown(sys.stdout):
        call_stage(main, load_params(paths.PARAMS), Workspace(), sys.argv[1:])


def call_stage(main: Main, params: Params, workspace: Workspace, arguments: Sequence[str]) -> None:
    name = Path(main.__code__.co_filename).stem
    if name not in ("example", "prepare"):
        _check_copy_has_unlabelled(params, workspace)
    if name in ("probe", "finetune"):
        _check_before_training(name, params, workspace)
    if not _probe_stands_in(params, workspace, name, *arguments):
        main(params, workspace, *arguments)
    if name == "prepare":  # here, so that the stage itself does not depend on `decision`
        progress.say(too_few_for_referral(params.decision.target_accuracy, workspace))


def exit_if_nothing_to_compute() -> None:
    """Under `python -m stages.NAME`, spare the script's imports where it would not be called.

    Importing torch takes seconds, which would be a large part of a run without a fine-tune.
    """
    if sys.argv[0] != "-m":  # Python's sign that it is still looking for the module
        return
    module, *arguments = sys.orig_argv[-len(sys.argv) :]
    name = module.rpartition(".")[2]
    with plain_errors(), progress.shown(sys.stdout):
        if _probe_stands_in(load_params(paths.PARAMS), Workspace(), name, *arguments):
            sys.exit()


def _check_copy_has_unlabelled(params: Params, workspace: Workspace) -> None:
    """An experiment's copy of the project lacks git-ignored images until `prepare` fetches them.

    DVC skips `prepare` there if data/unlabelled was empty when it last ran.
    """
    original, own = workspace.original / paths.UNLABELLED, paths.UNLABELLED
    is_copy = workspace.is_project and original.resolve() != own.resolve()
    if not (is_copy and params.data.unlabelled == own.as_posix() and original.is_dir()):
        return
    from calitune.dataset.walk import find_images  # Pillow, which not every stage needs

    if any(find_images(original)) and not any(find_images(own)):
        raise CalituneError(
            f"this experiment would run without the images of {own}, which DVC has not seen yet. "
            "Run `dvc repro prepare` in the project, and then start or queue the experiment again."
        )


def _check_before_training(stage: str, params: Params, workspace: Workspace) -> None:
    info = workspace.dataset()
    params.check_classes(info.classes, info.task_name)
    if stage == "probe" and workspace.is_project and params.model.is_local:
        is_tracked = Path(params.model.weights).resolve().is_relative_to(paths.WEIGHTS.resolve())
        if not is_tracked:
            progress.say(
                f"model.weights is outside {paths.WEIGHTS}/, so DVC will miss a changed file."
            )


def _probe_stands_in(params: Params, workspace: Workspace, *call: str) -> bool:
    """Write a stage's outputs without computing them, if `finetune.epochs: 0` allows that.

    DVC has no optional stage, so the probe's files take the place of the fine-tune's.
    """

    def copy_probe(*results: PathOf) -> None:
        for result in results:
            copy(workspace / result("probe"), workspace / result("finetune"))

    def is_the_probes(source: PathOf) -> bool:
        return _same(workspace / source("probe"), workspace / source("finetune"))

    val_logits = partial(paths.logits, split="val")
    match call:
        case ("finetune",) if params.finetune.epochs == 0:
            # Under torchrun, the first process alone writes.
            if not workspace.is_project or os.environ.get("RANK", "0") == "0":
                progress.say("finetune.epochs is 0, so the probe stays as it is.")
                copy_probe(paths.model, val_logits, partial(paths.features, split="pool"))
                workspace.save_features("finetune", "folds", np.empty(0, np.float32))
                Cost().save(workspace / paths.cost("finetune"))
                write(workspace / paths.HISTORY, [])
                Changes().save(workspace / paths.CHANGES)
        case ("diagnose",) if not read(list[Epoch], workspace / paths.HISTORY):
            Diagnosis().save(workspace / paths.DIAGNOSIS)
        case ("logits", "finetune") if is_the_probes(paths.model):
            test_logits = partial(paths.logits, split="test")
            copy_probe(test_logits, partial(paths.features, split="test"), paths.heatmaps)
        case ("calibrate", "finetune") if is_the_probes(val_logits):
            copy_probe(paths.calibration)
        case _:
            return False
    return True


def _same(first: Path, second: Path) -> bool:
    if first.is_dir():
        return all(_same(file, second / file.name) for file in first.iterdir())
    return first.exists() and second.exists() and filecmp.cmp(first, second, shallow=False)
