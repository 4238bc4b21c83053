"""Check the data and the fine-tune, and score both models before and after calibration."""

from collections.abc import Mapping

import numpy as np

from calitune.bundle import (
    Bundle,
    open_bundle,
    read_card,
    read_statistics,
    unfamiliar_in_validation,
)
from calitune.checks.audit import audit_labels
from calitune.checks.diagnosis import SavedResults, diagnose, summarise_training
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
from calitune.evaluation import ranking
from calitune.evaluation.run import evaluate_run
from calitune.familiarity.drift import Drift
from calitune.finetune.stored import Changes
from calitune.pipeline.history import missing_images
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage
from calitune.reporting import metric_files
from calitune.reporting.findings import for_git
from calitune.reporting.predictions import predictions_table
from calitune.reporting.terminal import details_text

Unfamiliar = Mapping[str, np.ndarray | None]  # by split, the rows that are referred as such


def main(params: Params, workspace: Workspace) -> None:
    census, bundle = Census.load(workspace / paths.CENSUS), open_bundle(workspace / paths.BUNDLE)
    write(
        workspace / paths.COPIES,
        [each for each in census.findings if each.code == "near_duplicates"],
    )
    earlier = [
        *census.findings,
        *read(list[AnyFacts], workspace / paths.SELF_TRAINING),
        *check_labels(workspace),
        *(diagnosis := check_finetune(workspace)).findings,
    ]
    calibrations = {r: Calibration.load(workspace / paths.calibration(r)) for r in paths.REGIMES}
    val = {name: workspace.logits(name, "val") for name in paths.REGIMES}
    test = {name: workspace.logits(name, "test") for name in paths.REGIMES}
    odd, drift = find_unfamiliar(workspace, bundle)
    learnt = set(workspace.pool().split.subjects)
    evaluation, findings = evaluate_run(
        calibrations, val, test, params.calibration, earlier, odd["test"], odd["val"], drift, learnt
    )
    training = summarise_training(
        diagnosis, read_card(workspace / paths.BUNDLE), evaluation.bundled
    )
    evaluation = evaluation.replace(model=bundle.id, training=training)
    findings += about_resolution(evaluation, census)

    summary = metric_files.summary(evaluation) | metric_files.held_out(test["probe"])
    write_json(workspace / paths.SUMMARY, summary)
    write(workspace / paths.FACTS, findings)
    write(workspace / paths.FINDINGS, for_git(findings))
    write_text(workspace / paths.DETAILS, metric_files.details_json(evaluation))
    write_text(workspace / paths.TRAINING_PLOT, metric_files.training_csv(workspace.history()))
    write_text(workspace / paths.RELIABILITY_PLOT, metric_files.reliability_csv(evaluation))
    write_by_image(workspace, bundle, odd)
    progress.say(details_text(evaluation, findings))
    progress.say(missing_images(workspace))  # again, since DVC may have restored `prepare`


def check_labels(workspace: Workspace) -> list[Facts]:
    """Rank the training and validation labels by how wrong they look."""
    suspects = workspace.as_shown(paths.SUSPECTS)
    audit, table = audit_labels(Outputs.load(workspace / paths.OUT_OF_FOLD), suspects)
    audit.save(workspace / paths.AUDIT, exact=False)
    write_table(workspace / paths.SUSPECTS, [table])
    progress.say(f"{suspects} ranks {audit.rows:,} labels, the most suspect first.\n")
    return audit.findings


def check_finetune(workspace: Workspace) -> Diagnosis:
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
    return diagnosis


def find_unfamiliar(workspace: Workspace, bundle: Bundle) -> tuple[Unfamiliar, Drift | None]:
    """The unfamiliar validation and held-out rows, and the held-out drift."""
    folder, regime = workspace / paths.BUNDLE, bundle.provenance.regime
    statistics = read_statistics(folder, bundle)
    if statistics is None:
        return {"val": None, "test": None}, None
    held_out = statistics.novelty(workspace.features(regime, "test"))
    features, by_fold = workspace.features(regime, "pool"), workspace.fold_features(regime)
    in_validation = unfamiliar_in_validation(folder, workspace.pool(), features, by_fold)
    unfamiliar = {"val": in_validation, "test": bundle.is_unfamiliar(held_out)}
    return unfamiliar, bundle.new_batch().add(held_out).drift()


def write_by_image(workspace: Workspace, bundle: Bundle, unfamiliar: Unfamiliar) -> None:
    """The shipped model's results for each image: by name for the user, and by digest for git."""
    calibration, regime = bundle.calibration, bundle.provenance.regime
    outputs = {split: workspace.logits(regime, split) for split in unfamiliar}
    tables = (predictions_table(calibration, outputs[s], s, unfamiliar[s]) for s in outputs)
    write_table(workspace / paths.PREDICTIONS, tables)

    val = outputs["val"]
    judged = ranking.judged_images(calibration, val, unfamiliar["val"])
    others = {"train": workspace.pool().split, "test": workspace.split("test")}
    write_table(workspace / paths.IMAGES, [ranking.every_image(judged, others, val.task)])
    write_table(workspace / paths.CONFUSION_PLOT, [metric_files.confusion_table(calibration, val)])
    write_text(workspace / paths.COVERAGE_PLOT, metric_files.coverage_csv(calibration, val))


if __name__ == "__main__":
    run_stage(main)
