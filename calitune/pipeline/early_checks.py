"""Refusals and warnings that come before anything trains.

They change no output, so a stage does not depend on the parameters that they read.
"""

from pathlib import Path

from calitune.core import paths, progress
from calitune.core.workspace import Workspace
from calitune.network.params import ModelParams
from calitune.pipeline.params import Params


def check_decision(params: Params, workspace: Workspace) -> None:
    info = workspace.dataset()
    params.decision.check_classes(info.classes, info.task_name)


def warn_of_untracked_weights(model: ModelParams, workspace: Workspace) -> None:
    is_tracked = Path(model.weights).resolve().is_relative_to(paths.WEIGHTS.resolve())
    if workspace.is_project and model.is_local and not is_tracked:
        progress.say(f"model.weights is outside {paths.WEIGHTS}/, so DVC will miss a changed file.")
