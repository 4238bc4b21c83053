"""Which labels may be wrong, from the probe's out-of-fold logits. It changes no label.

Rows are ranked by self-confidence, the probability of their own label: a model that never saw a
row's label has no reason to agree with a wrong one.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import chdtri

from calitune.checks.facts import SuspectLabels
from calitune.checks.stored import Audit, Suspect
from calitune.core.facts import Facts
from calitune.core.outputs import Outputs
from calitune.core.split import numbered_rows
from calitune.core.task import UNKNOWN, SingleLabel

SUSPECTS_SHOWN = 12
SMALLEST_PROPORTION = 0.01  # of wrong labels that raises a finding


def audit_labels(out_of_fold: Outputs, table_path: Path) -> tuple[Audit, pd.DataFrame]:
    """The result, and `id,label,suggested,score` for every row, the most suspect first.

    The finding sends its reader to `table_path`, where the caller saves that table.
    """
    given, row_of_label = _as_single_label(out_of_fold)
    # Active learning chooses hard images, which would pass for noise. They are only ranked.
    ordinary = given.take(np.flatnonzero(~out_of_fold.chosen[row_of_label]))
    temperature, wrong_proportion, is_significant = _fit_noise(ordinary)
    nll = np.zeros(len(out_of_fold))  # of each row's least likely label
    np.maximum.at(nll, row_of_label, given.nll(temperature))
    task, targets = out_of_fold.task, out_of_fold.targets
    suggested = np.where(targets == UNKNOWN, UNKNOWN, task.most_probable(out_of_fold.logits))
    columns = {
        "id": out_of_fold.ids,
        "label": task.as_text(targets),
        "suggested": task.as_text(suggested),
        "score": 1 - np.exp(-nll),
    }
    # By NLL, which keeps its order where scores round to 1.
    table = pd.DataFrame(columns).iloc[np.argsort(-nll, kind="stable")]
    disputed = table[table["label"] != table["suggested"]].head(SUSPECTS_SHOWN)
    suspects = [Suspect(row=row, **cells) for row, cells in disputed.iterrows()]

    wrong = round(wrong_proportion * len(given))
    findings: list[Facts] = []
    if is_significant and wrong_proportion >= SMALLEST_PROPORTION:
        found = SuspectLabels(
            labels=len(given),
            proportion=wrong_proportion,
            wrong=wrong,
            most=max(wrong, _confident_learning_count(given, temperature)),
            table=table_path.as_posix(),
        )
        findings.append(found)
    audit = Audit(rows=len(table), estimated_wrong=wrong, suspects=suspects, findings=findings)
    return audit, table


def _as_single_label(outputs: Outputs) -> tuple[Outputs, np.ndarray]:
    """A single-label row per given label, and each one's original row.

    Each known cell of multi-label data becomes a row of two classes, absent and present.
    """
    if outputs.task.exclusive:
        return outputs, np.arange(len(outputs))
    rows, labels = np.nonzero(outputs.targets != UNKNOWN)
    logits = np.column_stack([np.zeros(len(rows)), outputs.logits[rows, labels]])
    targets, task = outputs.targets[rows, labels], SingleLabel(("absent", "present"))
    return Outputs(logits, targets, numbered_rows(len(rows)), task), rows


def _confident_learning_count(outputs: Outputs, temperature: float) -> int:
    """The off-diagonal sum of the confident joint (Northcutt et al., 2021).

    It counts rows that suit another class as well as that class's own rows do on average. That
    includes some of the model's own mistakes, so it errs on the high side.
    """
    probabilities = outputs.task.probabilities(outputs.logits, temperature)
    of_label = np.exp(-outputs.nll(temperature))
    classes = len(outputs.classes)
    rows = np.bincount(outputs.targets, minlength=classes)
    thresholds = np.bincount(outputs.targets, of_label, classes) / np.maximum(rows, 1)
    confident = np.where(probabilities >= thresholds, probabilities, 0)
    return int((confident.any(axis=1) & (confident.argmax(axis=1) != outputs.targets)).sum())


def _fit_noise(outputs: Outputs) -> tuple[float, float, bool]:
    """A temperature, the proportion of wrong labels, and whether it is statistically significant.

    A mixture is fitted by maximum likelihood: a label follows the model's probabilities or, at
    some rate, the class frequencies. Counting disagreements would blame the labels for a weak
    model's mistakes. The rate errs low where people confuse the same classes as the model.
    """
    frequencies = np.bincount(outputs.targets) / len(outputs)
    at_random = frequencies[outputs.targets]

    def loss(point: np.ndarray) -> float:
        log_temperature, rate = point
        by_model = np.exp(-outputs.nll(np.exp(log_temperature)))
        return float(-np.log((1 - rate) * by_model + rate * at_random + 1e-300).mean())

    temperatures = (-1.5, 3.0)  # in logarithms
    clean = minimize(loss, [0, 0], bounds=[temperatures, (0, 0)])
    noisy = minimize(loss, [0, 0.05], bounds=[temperatures, (1e-6, 0.8)])
    log_temperature, rate = noisy.x
    # A likelihood-ratio test at 5%. The rate cannot be negative, so the test has one side.
    # A model that does no better than the classes' frequencies cannot judge a label.
    gain = min(clean.fun, -np.log(at_random).mean()) - noisy.fun
    is_significant = 2 * len(outputs) * gain > chdtri(1, 2 * 0.05)
    misses_its_class = 1 - frequencies @ frequencies  # a random label is sometimes right
    return float(np.exp(log_temperature)), float(rate * misses_its_class), bool(is_significant)
