"""The table of results: calitune beside a fixed baseline, an expert's own script and fastai.

calitune's seconds are those of a whole `dvc repro`. The script and fastai get as many seconds,
at each of several sizes, and keep the size that does best on their validation rows. The search is
not counted. They also get the same weights, and calitune's shape and flips.
"""

from dataclasses import dataclass, field
from importlib.util import find_spec
from math import nan
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from benchmarks.harness import REPOSITORY, Options, Project, last_release, peer
from calitune.core.shape import Shape

RIVALS = {
    "probe": "The probe alone",
    "released": "The defaults of 0.3.0",
    "tuned": "The expert's script",
    "fastai": "fastai",
}
FORMATS = {
    "accuracy": ".2%",
    "balanced accuracy": ".2%",
    "AUROC": ".2%",
    "average precision": ".2%",
    "decided": ".0%",
    "most missed": ".1%",
    "ECE": ".3f",
    "ECE of a perfect model": ".3f",
    "seconds": ".0f",
    "the defaults' time, of this": ".2f",
}
STRIDE = 32  # a backbone would drop the pixels beyond a multiple of this
GRACE = 1.5  # times the seconds given, which a peer may take since an epoch cannot be cut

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
            contest.seconds.append(figures["seconds"])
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
    seconds: list[float] = field(default_factory=list)  # of each run so far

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
        shipped = details["shipped"]
        perfect = details["regimes"][details["bundled"]]["test"]["ece_floor_after"]
        return {
            "accuracy": scores["accuracy"],
            "balanced accuracy": scores["balanced_accuracy"],
            "AUROC": details["regimes"][details["bundled"]]["test"]["auroc_after"],
            "average precision": (shipped["two_classes"] or {}).get("average_precision", nan),
            "decided": 1 - shipped["referred"]["value"],
            "most missed": project.json("metrics/summary.json")["shipped"]["test"].get(
                "missed", nan
            ),
            "ECE": scores["ece_after"],
            "ECE of a perfect model": perfect,
            "seconds": seconds,
        }

    def _peer(self, recipe: str) -> Figures:
        card = self._card()
        backbone, flips = card["backbone"], card["training"].get("flips", ["mirror"])
        same = ["--backbone", backbone["name"].removeprefix("timm:"), "--seconds", self.seconds[0]]
        same += ["--seed", self.seed, "--flips", *flips]
        trials = []
        for scale in self.options.scales:
            size = [STRIDE * round(scale * side / STRIDE) for side in Shape.of(backbone["size"])]
            trials.append(peer(recipe, self.options.table, *same, "--size", *size)[0])
            print(f"    {recipe}: {trials[-1]}", flush=True)
        in_time = [each for each in trials if each["seconds"] <= GRACE * self.seconds[0]]
        scores = max(in_time or trials, key=_on_validation)
        return {
            "accuracy": scores["accuracy"],
            "balanced accuracy": scores["balanced_accuracy"],
            "AUROC": scores.get("auroc", nan),
            "average precision": scores.get("average_precision", nan),
            "seconds": scores["seconds"],
        }


def _on_validation(trial: dict) -> tuple[float, float]:
    """A trial's rank: by average precision for two classes, or else by accuracy, then by NLL."""
    val = trial["val"]
    return val.get("average_precision", val["accuracy"]), -val["nll"]
