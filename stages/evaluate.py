"""Score the regimes before and after calibration, and say what can be believed."""

import numpy as np

from calitune.calibration.bundle import open_bundle, read_statistics, unfamiliar_in_validation
from calitune.calibration.drift import Batch
from calitune.calibration.stored import Calibration, better_regime
from calitune.checks.stored import Audit, Diagnosis
from calitune.core import paths, progress
from calitune.core.card import Epoch
from calitune.core.files import write_json, write_text
from calitune.core.records import Finding, read, write
from calitune.core.workspace import Workspace
from calitune.dataset.census import Census
from calitune.evaluation.run import evaluate_run
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage
from calitune.reporting import metric_files
from calitune.reporting.terminal import details_text


def main(params: Params, workspace: Workspace) -> None:
    calibrations = {r: Calibration.load(workspace / paths.calibration(r)) for r in paths.REGIMES}
    val = {name: workspace.logits(name, "val") for name in paths.REGIMES}
    test = {name: workspace.logits(name, "test") for name in paths.REGIMES}
    unfamiliar, unfamiliar_val, drift = _familiarity(workspace, better_regime(calibrations))
    history = read(list[Epoch], workspace / paths.HISTORY)
    earlier = [
        *Census.load(workspace / paths.CENSUS).findings,
        *read(list[Finding], workspace / paths.COPIES),
        *read(list[Finding], workspace / paths.SELF_TRAINING),
        *Audit.load(workspace / paths.AUDIT).findings,
        *Diagnosis.load(workspace / paths.DIAGNOSIS).findings,
    ]

    evaluation, findings = evaluate_run(
        calibrations,
        val,
        test,
        params.calibration,
        earlier,
        unfamiliar,
        unfamiliar_val,
        drift,
    )

    summary = metric_files.summary(evaluation) | metric_files.held_out(test["probe"])
    write_json(workspace / paths.SUMMARY, summary)
    write(workspace / paths.FINDINGS, findings)
    write_text(workspace / paths.DETAILS, metric_files.details_json(evaluation))
    write_text(workspace / paths.TRAINING_PLOT, metric_files.training_csv(history))
    write_text(workspace / paths.RELIABILITY_PLOT, metric_files.reliability_csv(evaluation))
    progress.say(details_text(evaluation, findings))


def _familiarity(
    workspace: Workspace, regime: str
) -> tuple[np.ndarray | None, np.ndarray | None, str | None]:
    """The unfamiliar held-out rows, the unfamiliar validation rows, and the held-out drift."""
    folder = workspace / paths.BUNDLE
    bundle = open_bundle(folder)
    statistics = read_statistics(folder, bundle)
    if statistics is None:
        return None, None, None
    held_out = statistics.novelty(workspace.features(regime, "test"))
    features, by_fold = workspace.features(regime, "pool"), workspace.fold_features(regime)
    in_validation = unfamiliar_in_validation(folder, workspace.pool(), features, by_fold)
    return bundle.is_unfamiliar(held_out), in_validation, Batch(bundle).add(held_out).drift()


if __name__ == "__main__":
    run_stage(main)
