"""Check the data and the fine-tune, and score both models before and after calibration."""

import numpy as np

from calitune.bundle import open_bundle, read_statistics, unfamiliar_in_validation
from calitune.checks.audit import audit_labels
from calitune.checks.diagnosis import SavedResults, diagnose
from calitune.checks.resolution import about_resolution
from calitune.checks.stored import Diagnosis
from calitune.core import paths, progress
from calitune.core.facts import AnyFacts, Facts
from calitune.core.files import write_json, write_text
from calitune.core.outputs import Outputs
from calitune.core.records import read, write
from calitune.core.tables import write_table
from calitune.core.workspace import Workspace
from calitune.dataset.census import Census
from calitune.decisions.stored import Calibration
from calitune.evaluation.run import evaluate_run
from calitune.familiarity.drift import Drift
from calitune.finetune.stored import Changes
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage
from calitune.reporting import metric_files
from calitune.reporting.findings import for_git
from calitune.reporting.predictions import predictions_table
from calitune.reporting.terminal import details_text


def main(params: Params, workspace: Workspace) -> None:
    census = Census.load(workspace / paths.CENSUS)
    write(
        workspace / paths.COPIES,
        [each for each in census.findings if each.code == "near_duplicates"],
    )
    earlier = [
        *census.findings,
        *read(list[AnyFacts], workspace / paths.SELF_TRAINING),
        *check_labels(workspace),
        *check_finetune(workspace),
    ]
    calibrations = {r: Calibration.load(workspace / paths.calibration(r)) for r in paths.REGIMES}
    val = {name: workspace.logits(name, "val") for name in paths.REGIMES}
    test = {name: workspace.logits(name, "test") for name in paths.REGIMES}
    unfamiliar = find_unfamiliar(workspace)
    learnt = set(workspace.pool().split.subjects)
    evaluation, findings = evaluate_run(
        calibrations, val, test, params.calibration, earlier, *unfamiliar, learnt
    )
    findings += about_resolution(evaluation, census)

    shipped = evaluation.bundled
    splits = {"val": (val[shipped], unfamiliar[1]), "test": (test[shipped], unfamiliar[0])}
    tables = [
        predictions_table(calibrations[shipped], outputs, name, odd)
        for name, (outputs, odd) in splits.items()
    ]
    write_table(workspace / paths.PREDICTIONS, tables)
    summary = metric_files.summary(evaluation) | metric_files.held_out(test["probe"])
    write_json(workspace / paths.SUMMARY, summary)
    write(workspace / paths.FACTS, findings)
    write(workspace / paths.FINDINGS, for_git(findings))
    write_text(workspace / paths.DETAILS, metric_files.details_json(evaluation))
    write_text(workspace / paths.TRAINING_PLOT, metric_files.training_csv(workspace.history()))
    write_text(workspace / paths.RELIABILITY_PLOT, metric_files.reliability_csv(evaluation))
    progress.say(details_text(evaluation, findings))


def check_labels(workspace: Workspace) -> list[Facts]:
    """Rank the training and validation labels by how wrong they look."""
    suspects = workspace.as_shown(paths.SUSPECTS)
    audit, table = audit_labels(Outputs.load(workspace / paths.OUT_OF_FOLD), suspects)
    audit.save(workspace / paths.AUDIT, exact=False)
    write_table(workspace / paths.SUSPECTS, [table])
    progress.say(f"{suspects} ranks {audit.rows:,} labels, the most suspect first.\n")
    return audit.findings


def check_finetune(workspace: Workspace) -> list[Facts]:
    """Look for the ways in which a fine-tune fails without an error."""
    diagnosis = Diagnosis()
    if workspace.history():
        probe, tuned = (
            SavedResults.load(workspace, "probe"),
            SavedResults.load(workspace, "finetune"),
        )
        changes = Changes.load(workspace / paths.CHANGES)
        diagnosis = diagnose(probe, tuned, changes, workspace.pool())
    diagnosis.save(workspace / paths.DIAGNOSIS)
    return diagnosis.findings


def find_unfamiliar(
    workspace: Workspace,
) -> tuple[np.ndarray | None, np.ndarray | None, Drift | None]:
    """The unfamiliar held-out rows, the unfamiliar validation rows, and the held-out drift."""
    folder = workspace / paths.BUNDLE
    bundle = open_bundle(folder)
    regime, statistics = bundle.provenance.regime, read_statistics(folder, bundle)
    if statistics is None:
        return None, None, None
    held_out = statistics.novelty(workspace.features(regime, "test"))
    features, by_fold = workspace.features(regime, "pool"), workspace.fold_features(regime)
    in_validation = unfamiliar_in_validation(folder, workspace.pool(), features, by_fold)
    return bundle.is_unfamiliar(held_out), in_validation, bundle.new_batch().add(held_out).drift()


if __name__ == "__main__":
    run_stage(main)
