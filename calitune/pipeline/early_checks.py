"""Refusals and warnings that come before anything trains.

They change no output, so a stage does not depend on the parameters that they read.
"""

import math
from pathlib import Path

import numpy as np

from calitune.core import paths, progress
from calitune.core.callers import caller
from calitune.core.split import Split
from calitune.core.task import UNKNOWN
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


def warn_of_unreachable_target(params: Params, workspace: Workspace) -> None:
    progress.say(too_few_for_referral(params.decision.target_accuracy, workspace))


def too_few_for_referral(target: float, workspace: Workspace) -> str:
    """A warning if not even a model without a mistake could reach `target`; else empty."""
    from calitune import proportions  # SciPy, which not every stage needs

    def best_target(rows: Split) -> float:
        known = rows.targets.reshape(len(rows), -1) != UNKNOWN
        groups = proportions.of_cells(rows.groups, known)
        return proportions.proportion_interval(np.ones(len(groups), bool), groups)[0]

    pool = workspace.pool()
    val = pool.split.take(pool.validation)
    if (best := best_target(val)) >= target:
        return ""
    groups = "" if val.groups is None else f" in {val.groups.max() + 1:,} groups"
    ways = ["label more images" + (" with `calitune label`" if caller().has_dvc else "")]
    if best_target(pool.split) >= target:
        folds = caller().overrides({"data.folds": 5})
        ways.append(f"validate on the training images too with {folds}")
    # Whole percentages, and tenths of one above 99%.
    steps = 100 if best < 0.99 else 1000
    lower = caller().overrides({"decision.target_accuracy": math.floor(best * steps) / steps})
    ways.append(f"lower the target with {lower}, which they can support if none is a mistake")
    return (
        f"Validation has {len(val):,} images{groups}, and {100 * target:g}% accuracy takes "
        f"{proportions.rows_without_a_mistake(target):,} independent ones without a mistake. So "
        f"every image will be referred, however good the model is. You can {', or '.join(ways)}."
    )
