"""A multi-label table (labels joined by `|`), against a plain loop and a single-label run."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from benchmarks.harness import Options, peer, show


def on_table(scratch: Path, options: Options) -> None:
    table = pd.read_csv(options.table, dtype=str, keep_default_na=False)
    if not table["label"].str.contains("|", regex=False).any():
        print("  This table is single-label.")
        return
    project = options.project(scratch / "several", "data.label_separator='|'")
    wall, scores = project.run("dvc", "repro").seconds, project.held_out()
    print(f"  mAP {scores['mean_average_precision']:.2%}, ECE {scores['ece_after']:.3f}")

    # The same images, each with just the first of its labels.
    one = replace(options, table=options.table.with_name("one.csv"))
    table.assign(label=table["label"].str.split("|").str[0]).to_csv(one.table, index=False)
    single = one.project(scratch / "one").run("dvc", "repro").seconds
    show("time, of one label's", wall / single, f"{wall:.0f} s against {single:.0f} s", most=1.2)

    recipe = project.json("models/finetune/model/model.json")["training"]
    size = project.json("data/prepared/dataset.json")["preprocessing"]["size"]
    same = ["--size", size, size, "--epochs", recipe["epochs"], "--flips", *recipe["flips"]]
    figures, seconds = peer("bce", options.table, "--rate", 0.002, *same)
    print(f"  a plain loop: mAP {figures['mean_average_precision']:.2%} in {seconds:.0f} s")
