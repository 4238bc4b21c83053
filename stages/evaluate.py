"""Score the regimes before and after calibration, and say what can be believed."""

from calitune.calibration.bundle import open_bundle, unfamiliar_in, unfamiliar_in_validation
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
    bundle, bundled = workspace / paths.BUNDLE, better_regime(calibrations)
    unfamiliar = unfamiliar_in(bundle, workspace.features(bundled, "test"))
    pool_features = workspace.features(bundled, "pool")
    unfamiliar_val = unfamiliar_in_validation(bundle, workspace.pool(), pool_features)
    threshold_rows = open_bundle(bundle).threshold_rows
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
        threshold_rows,
    )

    summary = metric_files.summary(evaluation) | metric_files.held_out(test["probe"])
    write_json(workspace / paths.SUMMARY, summary)
    write(workspace / paths.FINDINGS, findings)
    write_text(workspace / paths.DETAILS, metric_files.details_json(evaluation))
    write_text(workspace / paths.TRAINING_PLOT, metric_files.training_csv(history))
    write_text(workspace / paths.RELIABILITY_PLOT, metric_files.reliability_csv(evaluation))
    progress.say(details_text(evaluation, findings))


if __name__ == "__main__":
    run_stage(main)
