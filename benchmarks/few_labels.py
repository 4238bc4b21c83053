"""24 labels per class: accuracy, referral and time, and how often the target accuracy is met."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Options, show
from calitune.core.pool import Pool
from calitune.core.split import Split
from calitune.dataset.params import DataParams
from calitune.dataset.prepare import prepare
from calitune.decisions.decide import decide
from calitune.decisions.fitting import fit_calibration
from calitune.decisions.params import DecisionParams
from calitune.network.classifier import Classifier
from calitune.network.inference import features_of, logits_from
from calitune.network.params import ModelParams
from calitune.probe.probe import solve_probe

LABELS = 24  # per class
TARGET = 0.9
RUNS, PROBES = 3, 40  # draws


def on_table(scratch: Path, options: Options) -> None:
    _whole_runs(scratch, options)
    _probes(scratch, options.table)


def _whole_runs(scratch: Path, options: Options) -> None:
    table, target = pd.read_csv(options.table, dtype=str), f"decision.target_accuracy={TARGET}"
    pool, held_out = table[table["split"] != "test"], table[table["split"] == "test"]
    figures = []
    for draw in range(RUNS):
        drawn = pool.groupby("label").sample(LABELS, random_state=draw).assign(split="train")
        few = replace(options, table=options.table.with_name("few.csv"))
        pd.concat([drawn, held_out]).to_csv(few.table, index=False)
        project = few.project(scratch / str(draw), target)
        wall = project.run("dvc", "repro").seconds
        scores, shipped = project.held_out(), project.json("metrics/details.json")["shipped"]
        decided = 1 - shipped["referred"]["value"]
        accuracy_there = shipped["decided_accuracy"]["value"] or np.nan
        referral = shipped["unfamiliar"]["value"], decided, accuracy_there
        figures.append([scores["accuracy"], scores["ece_after"], *referral, wall])
    names = ["accuracy", "ECE", "unfamiliar", "decided", "accuracy there", "seconds"]
    runs = pd.DataFrame(figures, columns=names)
    print(pd.concat([runs, runs.mean().to_frame("mean").T]).round(3))


def _probes(scratch: Path, table: Path) -> None:
    """How often a probe's referral threshold meets the target, over many draws of the labels."""
    prepared = prepare(DataParams(source=str(table.parent), table=table.name), scratch / "prepared")
    everything, held_out = Split.join(prepared.train, prepared.val), prepared.test
    blank = Classifier.create(ModelParams(), prepared.info, seed=0).place()
    features, held_out_features = (features_of(blank, s.images) for s in (everything, held_out))
    met, targets = [], DecisionParams(target_accuracy=TARGET)
    for draw in range(PROBES):
        by_class = everything.rows.groupby(everything.targets)
        rows = by_class.sample(LABELS, random_state=draw).index.to_numpy()
        drawn = everything.take(rows)
        drawn = replace(drawn, rows=drawn.rows.assign(fold=np.arange(len(rows)) % 5))
        pool = Pool(drawn, []).cross_validated()
        model, _, validated = solve_probe(blank, features[rows], pool, "auto")
        calibration = fit_calibration(validated.outputs, targets)
        decisions = decide(calibration, model.card.task, logits_from(model, held_out_features))
        if not decisions.unsure.all():
            right = decisions.labels == held_out.targets
            met.append(right[~decisions.unsure].mean() >= TARGET)
    detail = f"{len(met)} of {PROBES} draws of the probe set a threshold"
    show("proportion that meet the target", np.mean(met) if met else np.nan, detail, least=0.9)
