"""What users do with a release, through the public API and the commands alone.

Run as a script under a release, it records that release's answers in one process.
test_released.py calls the same functions under today's code, so they must not change with it.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import sys
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import calitune

WAYS_TO_RECALIBRATE = ("labelled", "unlabelled", "prevalence")


def command(*words):
    """Run `calitune` in this process, and return what it prints."""
    main = distribution("calitune").entry_points["calitune"].load()
    printed = io.StringIO()
    with (
        patch("sys.argv", ["calitune", *map(str, words)]),
        patch.dict("os.environ", COLUMNS="200"),
        contextlib.redirect_stdout(printed),
    ):
        try:
            main()
        except SystemExit as end:
            assert not end.code, (words, end.code, printed.getvalue())
    return printed.getvalue()


def with_wrong_labels(table):
    """Without mistakes, the probe's penalty and temperature depend on where its solver stops."""
    is_wrong = (table.index % 13 == 5) & (table["split"] != "test")
    others = table["label"].map({"zero": "one", "one": "=two", "=two": "zero"})
    return table.assign(label=table["label"].mask(is_wrong, others))


def fields(value, names):
    return {name: getattr(value, name) for name in names.split()}


def flags_of(*words):
    return sorted(set(re.findall(r"(?<![\w-])(--[a-z][a-z0-9-]*|-[A-Za-z])\b", command(*words))))


def detailed_predictions(model, images):
    names = "path label confidence refer probabilities error reason set distance unlike converted"
    return [fields(each, names) for each in calitune.Predictor(model).predict(images)]


@dataclasses.dataclass
class User:
    project: Path  # made by the release, and only read here
    images: Path
    out: Path

    @property
    def bundle(self):
        return self.project / "models/bundle"

    # Since 0.1.0

    def first_flags(self):
        names = "init fetch plan inspect lr-range learning-curve predict export calibrate"
        return {"": flags_of("--help")} | {name: flags_of(name, "--help") for name in names.split()}

    def predictor(self):
        predictor = calitune.Predictor(bundle=str(self.bundle))
        paths = [f"{self.images}/one", f"{self.images}/labels.csv"]
        predictions = [
            fields(prediction, "path label confidence refer probabilities error")
            for prediction in predictor.predict(paths=paths)
        ]
        predictions[-1]["error"] = bool(predictions[-1]["error"])
        one_path = next(predictor.predict(f"{self.images}/zero")).label
        return {"classes": predictor.classes, "predictions": predictions, "one_path": one_path}

    def fit_temperature(self):
        cases = [
            ([4, 2, 1, -1, -2, -4], [1, 1, 0, 0, 1, 0]),
            ([[3, 0, 1], [0, 2, 1], [1, 0, 4]], [0, 1, 2]),
            ([[3, 0], [0, 2]], [1, 0]),
        ]
        fits = [calitune.fit_temperature(logits=logits, labels=labels) for logits, labels in cases]
        seen = {
            "outcomes": [fit.outcome for fit in fits],
            "log_temperatures": [np.log(fit.temperature) for fit in fits],
        }
        try:
            calitune.fit_temperature([[1, 2]], [5])
        except calitune.CalituneError as error:
            seen["refusal_is_value_error"] = isinstance(error, ValueError)
        return seen

    def inspect_training(self):
        layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
        model = torch.nn.Sequential(*layers)
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model[:2].parameters(), lr=0.1)
        result = calitune.inspect_training(model=model, optimizer=optimizer)
        stages = [fields(stage, "name trainable frozen rates norms") for stage in result.stages]
        return fields(result, "optimizer_matches missing extra") | {"stages": stages}

    def predict(self, *flags, bundle=None):
        table = self.out / "predictions.csv"
        command("predict", bundle or self.bundle, self.images, "--out", table, *flags)
        return table.read_bytes().decode()

    def export(self):
        command("export", self.bundle, self.out / "plain.onnx")

    def calibrate(self):
        stored = [self.project / f"data/logits/probe/{split}.npz" for split in ("val", "test")]
        # Only two classes have the keys of a threshold.
        two_classes = [self.out / "val.npz", self.out / "test.npz"]
        random = np.random.default_rng(0)
        for path in two_classes:
            labels = random.integers(2, size=400)
            np.savez(path, logits=random.normal(size=(400, 2)) + np.eye(2)[labels], labels=labels)
        return [
            json.loads(command("calibrate", val, "--test", test, "--resamples", 100, "--json"))
            for val, test in (stored, two_classes)
        ]

    # Since 0.2.0

    def later_flags(self):
        return {name: flags_of(name, "--help") for name in ("upgrade", "evaluate", "recalibrate")}

    def predictor_with_details(self):
        file = min(self.images.glob("one/*.png"))
        inputs = [self.images / "zero", file.read_bytes(), np.zeros((20, 20, 3), np.uint8)]
        [drawn] = calitune.Predictor(self.bundle).predict(file, heatmaps=True)
        return {
            "predictions": detailed_predictions(self.bundle, inputs),
            "heatmap": [drawn.heatmap.shape, drawn.heatmap.dtype.name],
        }

    def predict_with_details(self):
        return self.predict("--details")

    def export_with_details(self):
        command("export", self.bundle, self.out / "details.onnx", "--details")

    def predictor_on_graphs(self):
        graphs = ("plain.onnx", "details.onnx")
        return [detailed_predictions(self.out / name, self.images) for name in graphs]

    def fit(self, changes=()):
        frame = with_wrong_labels(pd.read_csv(self.images / "labels.csv"))
        frame["path"] = [self.images / path for path in frame["path"]]
        corrections = self.out / "corrections.csv"
        corrections.write_bytes((self.project / "corrections.csv").read_bytes())
        params = {
            "data.image_size": 32,
            "model.backbone": "timm:test_resnet",
            "model.weights": "random",
            "finetune.epochs": 1,
            "calibration.resamples": 100,
        }
        folder = self.out / "fitted"
        options = {"corrections": corrections, "minutes": None, "verbose": False}
        result = calitune.fit(source=frame, out=folder, params=params | dict(changes), **options)
        return {
            "arguments": [
                [each.name, each.kind.name, repr(each.default)]
                for each in inspect.signature(calitune.fit).parameters.values()
            ],
            "fields": [field.name for field in dataclasses.fields(result)],
            "files": [path.relative_to(folder).as_posix() for path in folder.rglob("*")],
            "suspects": pd.read_csv(folder / "suspects.csv").columns.tolist(),
            "summary": result.summary,
            "findings": [fields(finding, "code regime message") for finding in result.findings],
            "params": result.params,
            "paths": [path.relative_to(folder).name for path in (result.bundle, result.report)],
            "predictions": [each.label for each in result.predictor.predict(self.images)],
            "shown_as": result._repr_html_().split()[0],
        }

    def evaluate(self):
        options = ["--table", "labels.csv", "-S", "calibration.resamples=100", "--json"]
        printed = command("evaluate", self.bundle, self.images, *options, "--out", self.out / "at")
        assert (self.out / "at/report.html").is_file()
        return json.loads(printed)

    def recalibrate(self, *options):
        """What each new bundle predicts. The `options` are for labelled images."""
        arguments = {
            "labelled": [self.images, "--table", "labels.csv", "-S", "decision.coverage=0.8"],
            "unlabelled": ["--unlabelled", self.images],
            "prevalence": ["--prevalence", "one=10%", "--prevalence", "zero=0.6"],
        }
        arguments["labelled"] += options
        for way in WAYS_TO_RECALIBRATE:
            command("recalibrate", self.bundle, *arguments[way], "--out", self.out / way)
        return {way: self.predict("--details", bundle=self.out / way) for way in arguments}

    # Since 0.3.0

    def latest_flags(self):
        return {name: flags_of(name, "--help") for name in ("next", "label", "compare", "serve")}

    def predict_one(self):
        prediction = calitune.Predictor(self.bundle).predict_one(min(self.images.glob("one/*.png")))
        return fields(prediction, "label confidence refer reason distance_ratio nearest_mean")

    def export_int8(self):
        with contextlib.chdir(self.project):
            command("export", self.bundle, self.out / "int8.onnx", "--int8")

    def predictor_on_int8(self):
        return detailed_predictions(self.out / "int8.onnx", self.images)

    def compare(self):
        with contextlib.chdir(self.project):
            return json.loads(command("compare", "workspace", "--held-out", "--json"))


USES = {
    "0.1.0": "first_flags predictor fit_temperature inspect_training predict export calibrate",
    "0.2.0": "later_flags predictor_with_details predict_with_details export_with_details "
    "predictor_on_graphs fit evaluate recalibrate",
    "0.3.0": "latest_flags predict_one export_int8 predictor_on_int8 compare",
}

if __name__ == "__main__":
    version, *folders = sys.argv[1:]
    user = User(*map(Path, folders))
    answers = {}
    for release, names in USES.items():
        answers |= {name: getattr(user, name)() for name in names.split()}
        if release == version:
            break
    (user.out / "answers.json").write_text(json.dumps(answers))
