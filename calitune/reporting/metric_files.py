"""The contents of the files under metrics/, and of `calitune calibrate --json`."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from calitune.core.callers import LogitsCaller, advising
from calitune.core.card import Epoch
from calitune.core.facts import Facts
from calitune.core.files import DECIMALS, to_json
from calitune.core.outputs import Outputs
from calitune.core.split import digest_of
from calitune.core.task import UNKNOWN
from calitune.decisions.decide import decide
from calitune.decisions.stored import Calibration
from calitune.evaluation.forecasts import risk_coverage
from calitune.evaluation.shipped import DecidedRows
from calitune.evaluation.stored import Assessment, Evaluation, Scores
from calitune.reporting.findings import worded

EPOCH_COLUMNS = ("epoch", "train_loss", "train_accuracy", "val_loss", "val_accuracy")


def summary(evaluation: Evaluation) -> dict[str, JsonValue]:
    """The few figures that `dvc exp show` and a review list, as summary.json has them."""
    regimes = {name: _headline(assessment) for name, assessment in evaluation.regimes.items()}
    for name, assessment in evaluation.regimes.items():
        if assessment.test:
            regimes[name]["calibration_verdict"] = assessment.test.calibration_verdict.verdict
    if evaluation.finetune_verdict:
        *_, last = regimes.values()
        last["verdict"] = evaluation.finetune_verdict.verdict
    shipped: JsonValue = {
        "val": _rounded(dict(evaluation.shipped_figures("val"))),
        "test": _rounded(dict(evaluation.shipped_figures("test"))),
    }
    return {"shipped": shipped, **regimes, "bundled": evaluation.bundled, "model": evaluation.model}


def held_out(test: Outputs) -> dict[str, JsonValue]:
    """The held-out set's size and digest. Two runs' scores are comparable only if these match."""
    return {"held_out": {"images": len(test), "digest": digest_of(test, test.classes)}}


def _headline(assessment: Assessment) -> dict[str, JsonValue]:
    splits = {"val": assessment.val, "test": assessment.test}
    figures = {name: _main_scores(split) for name, split in splits.items() if split}
    return {"temperature": round(assessment.temperature, DECIMALS), **figures}


def _main_scores(split: Scores) -> JsonValue:
    figures = {
        "accuracy": split.accuracy,
        "nll_before": split.nll_before,
        "nll_after": split.nll_after,
        "ece_before": split.ece_before,
        "ece_after": split.ece_after,
        "auroc": split.auroc_after,
        "balanced_accuracy": split.balanced_accuracy,
    }
    if split.confusion is None:  # multi-label
        figures["mean_average_precision"] = split.mean_average_precision
    return _rounded(figures)


def _rounded(figures: Mapping[str, float | None]) -> JsonValue:
    return {name: value and round(value, DECIMALS) for name, value in figures.items()}


def details_json(evaluation: Evaluation) -> str:
    """The text of details.json, with each list of numbers on one line for a readable diff."""
    text = to_json(evaluation.model_dump(mode="json"))
    return re.sub(r'\[\n[^\[\]{}"]*\]', lambda found: "".join(found[0].split()), text)


@advising(LogitsCaller())
def model_json(evaluation: Evaluation, findings: Sequence[Facts]) -> str:
    """One model's results, as `calitune calibrate --json` prints them."""
    assessment = evaluation.regimes[evaluation.bundled]
    rest = {
        "findings": worded(findings),
        "classes": evaluation.classes,
        "details": assessment,
        "shipped": evaluation.shipped,
    }
    return to_json(_headline(assessment) | to_jsonable_python(rest))


def training_csv(history: Sequence[Epoch]) -> str:
    rows = ([getattr(epoch, name) for name in EPOCH_COLUMNS] for epoch in history)
    return _csv(EPOCH_COLUMNS, rows)


def reliability_csv(evaluation: Evaluation) -> str:
    """The held-out reliability curve of the last regime, the fine-tune, after calibration."""
    *_, last = evaluation.regimes.values()
    assert last.test is not None
    curve = dict(last.test.after.reliability)
    return _csv(list(curve), zip(*curve.values(), strict=True))


def confusion_table(calibration: Calibration, val: Outputs) -> pd.DataFrame:
    """Validation's true and given labels, sorted. Multi-label has a row for each known answer."""
    task, labels = val.task, decide(calibration, val.task, val.logits).labels
    sides = [task.as_text(each) for each in (val.targets, labels)]
    if not task.exclusive:
        known = val.targets != UNKNOWN
        sides = [
            np.where(each[known] == 1, "present", "absent").tolist()
            for each in (val.targets, labels)
        ]
    return pd.DataFrame(sorted(zip(*sides, strict=True)), columns=["actual", "predicted"])


def coverage_csv(calibration: Calibration, val: Outputs) -> str:
    """Validation's accuracy against the proportion decided, from the most confident images on."""
    confidence = decide(calibration, val.task, val.logits).confidence
    curve = risk_coverage(confidence, DecidedRows.of(calibration, val).hits)
    return _csv(["decided", "accuracy"], zip(curve.coverage, 1 - np.array(curve.risk), strict=True))


def _csv(header: Sequence[str], rows: Iterable[Sequence[float | None]]) -> str:
    cells = (["" if x is None else str(round(x, DECIMALS)) for x in row] for row in rows)
    return "".join(",".join(line) + "\n" for line in [header, *cells])
