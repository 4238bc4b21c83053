"""The table of results: calitune beside a fixed baseline, an expert's own script and fastai.

calitune's seconds are those of a whole `dvc repro`. An expert knows what size and flips suit the
images, so the script and fastai get those that calitune chose, and the same weights.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from benchmarks.harness import REPOSITORY, Options, Project, last_release, peer

RIVALS = {
    "probe": "The probe alone",
    "released": "The defaults of 0.3.0",
    "tuned": "The expert's script",
    "fastai": "fastai",
}
FORMATS = {
    "accuracy": ".2%",
    "balanced accuracy": ".2%",
    "ECE": ".3f",
    "ECE of a perfect model": ".3f",
    "seconds": ".0f",
    "the defaults' time, of this": ".2f",
}

Figures = dict[str, float]  # by the keys of FORMATS


def on_table(scratch: Path, options: Options) -> None:
    rivals = list(options.rivals)
    if "fastai" in rivals and not find_spec("fastai"):
        print("  fastai is not installed, so it is left out.")
        rivals.remove("fastai")
    runs = []
    for seed in options.seeds:  # the rivals are interleaved, so a slow spell hits them all
        contest = Contest(scratch / str(seed), options, seed)
        for name in ("defaults", *rivals):
            figures = contest.run(name)
            shown = (f"{key} {value:{FORMATS[key]}}" for key, value in figures.items())
            print(f"  seed {seed}, {name}: {', '.join(shown)}", flush=True)
            runs.append({"name": RIVALS.get(name, "The defaults"), **figures})

    means = pd.DataFrame(runs).groupby("name", sort=False).mean()
    means["the defaults' time, of this"] = means["seconds"].iloc[0] / means["seconds"]
    rows = means.astype(object).where(means.notna(), None).itertuples()
    headers = [f"Mean of {len(options.seeds)} seeds", *means]
    formats = ["", *(FORMATS[column] for column in means)]
    print(f"\n  The defaults chose {contest.choices()}.\n")
    print(tabulate(rows, headers, tablefmt="github", floatfmt=formats))


@dataclass(frozen=True)
class Contest:
    """The runs of one seed. The defaults must run first."""

    folder: Path
    options: Options
    seed: int

    def run(self, name: str) -> Figures:
        match name:
            case "defaults":
                return self._calitune(name)
            case "probe":
                return self._calitune(name, "finetune.epochs=0")
            case "released":
                return self._calitune(name, code=last_release(self.folder))
            case _:
                return self._peer(name)

    def choices(self) -> str:
        card = self._card()
        backbone, epochs = card["backbone"], card["training"].get("epochs", 0)
        return f"{backbone['name']} at {backbone['size']} px, and {epochs} epochs"

    def _card(self) -> dict:
        return Project(self.folder / "defaults").json("models/finetune/model/model.json")

    def _calitune(self, name: str, *overrides: str, code: Path = REPOSITORY) -> Figures:
        root = self.folder / name
        project = self.options.project(
            root, f"seed={self.seed}", *overrides, code=code, as_user=True
        )
        seconds, scores = project.run("dvc", "repro").seconds, project.held_out()
        details = project.json("metrics/details.json")
        perfect = details["regimes"][details["bundled"]]["test"]["ece_floor_after"]
        return {
            "accuracy": scores["accuracy"],
            "balanced accuracy": scores["balanced_accuracy"],
            "ECE": scores["ece_after"],
            "ECE of a perfect model": perfect,
            "seconds": seconds,
        }

    def _peer(self, recipe: str) -> Figures:
        card = self._card()
        backbone, flips = card["backbone"], card["training"].get("flips", ["mirror"])
        same = ["--backbone", backbone["name"].removeprefix("timm:"), "--size", backbone["size"]]
        table = self.options.table
        scores, seconds = peer(recipe, table, *same, "--seed", self.seed, "--flips", *flips)
        return {
            "accuracy": scores["accuracy"],
            "balanced accuracy": scores["balanced_accuracy"],
            "seconds": seconds,
        }
