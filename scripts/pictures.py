"""Remake the manual's pictures from real runs on EuroSAT.

    calitune fetch eurosat eurosat
    python -m scripts.pictures eurosat /tmp/runs              # every picture
    python -m scripts.pictures eurosat /tmp/runs reliability  # only those that you name

The runs are kept in the second folder, so that a picture can be redrawn without training.
docs/method.md quotes their figures, which this prints.
"""

import io
import random
import shutil
import subprocess
from argparse import ArgumentParser
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy.special import expit

from calitune import fit_temperature
from calitune.checks.stored import Diagnosis
from calitune.core import paths
from calitune.core.card import Epoch
from calitune.core.files import read_json
from calitune.core.outputs import Outputs
from calitune.core.records import read
from calitune.evaluation.stored import Evaluation
from calitune.finetune.batchnorm import POLICIES
from calitune.reporting.charts import BLUE, GREY, ORANGE

PICTURES = Path(__file__).parents[1] / "docs/pictures"
IMAGES_PER_CLASS = {"train": 30, "val": 30, "test": 60}
SETTINGS = (
    "model.backbone=timm:resnet18.a1_in1k",
    "data.image_size=64",
    "finetune.epochs=6",
    "finetune.bn_policy=frozen_stats",
)


@dataclass(frozen=True)
class Runs:
    """One project, and a copy of the results of each experiment in it."""

    eurosat: Path
    folder: Path

    @property
    def project(self) -> Path:
        return self.folder / "land-cover"

    def baseline(self) -> Path:
        kept = self.folder / "baseline"
        if not kept.exists():
            options = [word for setting in SETTINGS for word in ("-S", setting)]
            init = ["calitune", "init", str(self.project), "--data", str(self._subset())]
            subprocess.run([*init, *options], check=True)
            self._run("dvc", "repro")
            self._run("git", "add", ".")
            self._run("git", "commit", "-qm", "Record the baseline")
            shutil.copytree(
                self.project, kept, ignore=shutil.ignore_patterns(".*", "*.safetensors")
            )
        return kept

    def experiment(self, setting: str) -> Path:
        baseline, kept = self.baseline(), self.folder / setting
        if setting in SETTINGS:
            return baseline
        if not kept.exists():
            self._run("git", "restore", ".")
            self._run("dvc", "exp", "run", "-S", setting, "evaluate")
            shutil.copytree(
                self.project, kept, ignore=shutil.ignore_patterns(".*", "*.safetensors")
            )
        return kept

    def partly_labelled(self) -> Path:
        """A project of unlabelled images, in which one batch was answered from their folders."""
        project = self.folder / "to-label"
        if not project.exists():
            self.baseline()
            images = self.folder / "images/test"
            run = partial(subprocess.run, check=True)
            run(["calitune", "init", project, "--unlabelled", images, "-S", SETTINGS[0]])
            run(["calitune", "next", "--count", "120"], cwd=project)
            batch = pd.read_csv(project / "next.csv")
            batch["new_label"] = [Path(path).parent.name for path in batch["path"]]
            batch.to_csv(project / "next.csv", index=False)
            run(["calitune", "label", "--from", "next.csv"], cwd=project)
        return project

    def _subset(self) -> Path:
        subset = self.folder / "images"
        for folder in filter(Path.is_dir, self.eurosat.iterdir()):
            files = sorted(folder.glob("*.jpg"))
            random.Random(0).shuffle(files)
            for split, count in IMAGES_PER_CLASS.items():
                (subset / split / folder.name).mkdir(parents=True, exist_ok=True)
                for _ in range(count):
                    shutil.copy(files.pop(), subset / split / folder.name)
        return subset

    def _run(self, *command: str) -> None:
        subprocess.run(command, cwd=self.project, check=True)


def report(runs: Runs) -> bytes:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 930, "height": 1200}, device_scale_factor=1.5)
        page.goto((runs.baseline() / paths.REPORT).as_uri())
        below = page.get_by_role("heading", name="What to do next").bounding_box()
        assert below
        return page.screenshot(clip={"x": 0, "y": 0, "width": 930, "height": below["y"] - 10})


def labelling(runs: Runs) -> bytes:
    command = ["calitune", "label", "--no-browser"]
    with (
        subprocess.Popen(command, cwd=runs.partly_labelled(), stdout=subprocess.PIPE) as server,
        sync_playwright() as playwright,
    ):
        try:
            assert server.stdout
            address = server.stdout.readline().split()[-1].decode()
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1100, "height": 620})
            page.goto(address)
            page.locator("#size").fill("80")
            page.locator(".group").nth(1).locator(".tile").first.click()
            page.wait_for_load_state("networkidle")
            return page.screenshot()
        finally:
            server.terminate()


def probe_and_finetune(runs: Runs) -> bytes:
    [axes] = _panels(1, height=3.3)
    recalls = {}
    for regime in paths.REGIMES:
        test = Outputs.load(runs.baseline() / paths.logits(regime, "test"))
        recalls[regime] = np.bincount(test.targets, test.hits()) / np.bincount(test.targets)
        print(f"{regime}: held-out accuracy {test.hits().mean():.1%}")
    print(Evaluation.load(runs.baseline() / paths.DETAILS).finetune_verdict)
    order = np.argsort(recalls["probe"])
    names = np.array(test.classes)[order]
    floor, ceiling = recalls["probe"][order], recalls["finetune"][order]
    axes.hlines(names, floor, ceiling, color=GREY)
    axes.plot(floor, names, "s", color=ORANGE, markersize=8, label="probe")
    axes.plot(ceiling, names, "o", color=BLUE, label="fine-tune")
    axes.set_xlabel("Held-out images of the class that it gets right")
    _in_percent(axes.xaxis)
    return _drawn(axes)


def learning_rates(runs: Runs) -> bytes:
    rates, similarity = _panels(2)
    for label, run, marker, colour in (
        ("decay: 0.5", runs.baseline(), "o-", BLUE),
        ("decay: 1", runs.experiment("finetune.decay=1"), "s-", ORANGE),
    ):
        stages = Diagnosis.load(run / paths.DIAGNOSIS).stages
        rates.plot([s.name for s in stages], [s.rate for s in stages], marker, color=colour)
        kept = {s.name: s.similarity for s in stages if s.similarity is not None}
        similarity.plot(list(kept), list(kept.values()), marker, color=colour, label=label)
        print(f"{label}: validation accuracy {_accuracies(run)[-1]:.1%}")
    rates.set_ylabel("Peak learning rate")
    rates.locator_params("y", nbins=5)
    similarity.set(ylabel="Similarity to the pretrained features", ylim=(0, 1.05))
    return _drawn(similarity)


def batchnorm(runs: Runs) -> bytes:
    [axes] = _panels(1)
    for policy, marker, colour in zip(POLICIES, "so^D", (ORANGE, BLUE, "black", GREY), strict=True):
        accuracies = _accuracies(runs.experiment(f"finetune.bn_policy={policy}"))
        epochs = range(1, len(accuracies) + 1)
        axes.plot(epochs, accuracies, marker=marker, color=colour, label=policy)
        print(f"{policy}: validation accuracy {accuracies[-1]:.1%}")
    probe = Outputs.load(runs.baseline() / paths.logits("probe", "val")).hits().mean()
    axes.axhline(probe, color=GREY, linestyle=":", label="the probe")
    axes.set(xlabel="Epoch", ylabel="Validation accuracy")
    _in_percent(axes.yaxis)
    return _drawn(axes)


def reliability(runs: Runs) -> bytes:
    model = Evaluation.load(runs.baseline() / paths.DETAILS).regimes["finetune"]
    assert model.test
    print(read_json(runs.baseline() / paths.SUMMARY)["finetune"]["test"])
    sides = {
        "Before": (model.test.before.reliability, ORANGE),
        f"After, with T = {model.temperature:.2f}": (model.test.after.reliability, BLUE),
    }
    for axes, (title, (curve, colour)) in zip(_panels(2), sides.items(), strict=True):
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="perfect")
        axes.scatter(curve.confidence, curve.accuracy, curve.rows, colour, clip_on=False, zorder=3)
        axes.set(title=title, xlabel="Confidence", ylabel="Accuracy")
    return _drawn(axes)


def calibration_hurts(_: Runs) -> bytes:
    splits = {
        "validation": ([4, 2, 1, -1, -2, -4], [1, 1, 0, 0, 1, 0], BLUE),
        "held out": ([3, 1.5, 0.5, -0.5, -1.5, -3], [1, 1, 1, 0, 0, 0], ORANGE),
    }
    logits, labels, _colour = splits["validation"]
    fitted = fit_temperature(np.array(logits), np.array(labels)).temperature
    [axes] = _panels(1, height=2.6)
    for name, (logits, labels, colour) in splits.items():
        margins = np.where(labels, 1, -1) * np.array(logits)
        temperatures = np.array([1, fitted, *np.linspace(0.6, 4, 100)])
        nll = -np.log(expit(margins / temperatures[:, None])).mean(axis=1)
        axes.plot(temperatures[2:], nll[2:], color=colour, label=name)
        axes.plot(temperatures[:2], nll[:2], "o", color=colour)
        print(f"{name}: NLL {nll[0]:.3f}, and {nll[1]:.3f} at T = {fitted:.2f}")
    axes.set_xticks([1, fitted, 3, 4], ["1\nuncalibrated", f"{fitted:.2f}\nfitted", "3", "4"])
    axes.set(xlabel="Temperature", ylabel="NLL (lower is better)")
    return _drawn(axes)


def _accuracies(run: Path) -> list[float]:
    return [epoch.val_accuracy for epoch in read(list[Epoch], run / paths.HISTORY)]


def _in_percent(axis: Axis) -> None:
    axis.set_major_locator(MultipleLocator(0.05))
    axis.set_major_formatter(PercentFormatter(1, decimals=0))


def _panels(count: int, height: float = 3) -> list[Axes]:
    # On opaque white, which reads the same in GitHub's light and dark themes.
    figure = Figure(figsize=(7.5, height), facecolor="white", layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8eaed")
        axes.set_axisbelow(True)
    return panels


def _drawn(with_legend: Axes) -> bytes:
    with_legend.legend(framealpha=1)
    figure, file = with_legend.get_figure(root=True), io.BytesIO()
    assert figure
    figure.savefig(file, dpi=120)
    return file.getvalue()


def main() -> None:
    drawings = (
        report,
        labelling,
        probe_and_finetune,
        batchnorm,
        learning_rates,
        reliability,
        calibration_hurts,
    )
    by_name = {draw.__name__: draw for draw in drawings}
    parser = ArgumentParser(description="Remake the pictures in docs/pictures.")
    parser.add_argument("eurosat", type=Path, help="EuroSAT as class folders")
    parser.add_argument("runs", type=Path, help="a folder outside any repository, for the runs")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(by_name)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(by_name):
        parser.error(f"there is no picture named {', '.join(unknown)}")
    runs = Runs(arguments.eurosat, arguments.runs.resolve())
    for name in arguments.names or by_name:
        picture = Image.open(io.BytesIO(by_name[name](runs))).convert("RGB")
        if by_name[name] is labelling:  # its photographs need more colours than a palette has
            picture.save(PICTURES / f"{name}.jpg", quality=80, optimize=True)
            continue
        few_colours = picture.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        few_colours.save(PICTURES / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
