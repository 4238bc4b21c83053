"""`export --int8` against the float graph of the same probe, on one thread and held-out images."""

from pathlib import Path

import numpy as np

from benchmarks.harness import Options, fastest, show
from calitune.core import paths
from calitune.core.outputs import Outputs
from calitune.core.split import Split
from calitune.evaluation.metrics import results_of
from calitune.prediction.engine import scores_of
from calitune.prediction.on_onnx import OnnxEngine

TIMED = 256  # images


def on_table(scratch: Path, options: Options) -> None:
    project = options.project(scratch / "project", "finetune.epochs=0")
    project.run("dvc", "repro", "calibrate")
    project.run("calitune", "export", paths.BUNDLE, "float.onnx")
    project.run("calitune", "export", paths.BUNDLE, "int8.onnx", "--int8")
    graphs = project.root / "float.onnx", project.root / "int8.onnx"
    compare(*graphs, Split.load(project.root / paths.store("test")))


def compare(float_graph: Path, int8_graph: Path, held_out: Split) -> None:
    exact, int8 = OnnxEngine(float_graph, threads=1), OnnxEngine(int8_graph, threads=1)
    pictures = np.asarray(held_out.images[:TIMED])
    slow, fast = fastest(lambda: scores_of(exact, pictures), lambda: scores_of(int8, pictures))
    detail = f"{len(pictures) / fast:.0f} against {len(pictures) / slow:.0f} images a second"
    show("speed", slow / fast, detail, least=2)
    (old, old_ece), (new, new_ece) = (_accuracy_and_ece(each, held_out) for each in (exact, int8))
    show("points lost", 100 * (old - new), f"{new:.2%} against {old:.2%}", most=1)
    show("ECE", new_ece, f"the float graph's is {old_ece:.3f}", most=0.025)


def _accuracy_and_ece(engine: OnnxEngine, split: Split) -> tuple[float, float]:
    logits, bundle = scores_of(engine, split.images).logits, engine.bundle
    measured = results_of(
        Outputs(logits, split.targets, split.rows, bundle.task), bundle.calibration
    )
    return float(measured.correct.mean()), measured.forecasts.ece()
