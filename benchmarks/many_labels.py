"""The scores and intervals of `calitune evaluate` on 5,000 rows, as the labels become many."""

import time
from pathlib import Path

import numpy as np

from benchmarks.harness import show
from calitune.core.outputs import Outputs
from calitune.core.split import numbered_rows
from calitune.core.task import MultiLabel
from calitune.decisions.fitting import fit_calibration
from calitune.decisions.params import DecisionParams
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.run import evaluate_model


def simulated(rows: int, labels: int) -> Outputs:
    random, prevalences = np.random.default_rng(rows), np.geomspace(0.3, 0.01, labels)
    present = random.random((rows, labels)) < prevalences
    evidence = 3 * (2 * present - 1) * (1.5 + random.normal(size=present.shape))
    logits = evidence + np.log(prevalences / (1 - prevalences))
    task = MultiLabel(tuple(map(str, range(labels))))
    return Outputs(logits.astype(np.float32), present.astype(np.int8), numbered_rows(rows), task)


def cpu_seconds(labels: int) -> float:
    calibration = fit_calibration(simulated(300, labels), DecisionParams())
    site, start = simulated(5000, labels), time.process_time()
    evaluate_model(calibration, None, site, CalibrationParams())
    return time.process_time() - start


def main(scratch: Path) -> None:
    few, many = cpu_seconds(100), cpu_seconds(400)
    show(
        "CPU time of 400 labels, of 100's",
        many / few,
        f"{many:.1f} s against {few:.1f} s",
        most=4.5,
    )
