"""The contents of the files under metrics/: details, summary, findings and DVC's plots."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from calitune.calibration.assessment import Assessment, assess, held_out_findings
from calitune.calibration.fitted import Calibration
from calitune.calibration.intervals import Bootstrap
from calitune.core.files import DECIMALS, to_json
from calitune.core.logits import Logits
from calitune.params.calibration import CalibrationParams
from calitune.params.schema import Params
from calitune.records.findings import Finding

FORMAT = 1
HEADLINE = ("accuracy", "nll_before", "nll_after", "ece_before", "ece_after")
EPOCH_COLUMNS = ("epoch", "train_loss", "train_accuracy", "val_loss", "val_accuracy")

Details = dict[str, Any]  # docs/calibration.md lists the keys


def evaluate(
    calibrations: dict[str, Calibration],
    val: dict[str, Logits],
    test: dict[str, Logits],
    settings: CalibrationParams,
) -> tuple[Details, list[Finding]]:
    """Assess the probe and the fine-tune, and compare them. Each argument is keyed by regime."""
    regimes, findings = {}, []
    for regime, calibration in calibrations.items():
        regimes[regime] = assess(calibration, val[regime], test[regime], settings)
        findings += calibration.findings
        findings += held_out_findings(regimes[regime], test[regime], regime)

    rows = test["probe"]
    correct = {regime: test[regime].logits.argmax(axis=1) == rows.labels for regime in test}
    bootstrap = Bootstrap(len(rows.labels), rows.groups, settings.resamples)
    verdict = bootstrap.compare(correct["finetune"], correct["probe"], higher_is_better=True)
    if verdict.verdict == "worse":
        message = (
            f"On held-out data the fine-tune is {-100 * verdict.difference:.1f} points below the "
            "probe, which is beyond noise. Suspect the learning rate or the BatchNorm policy."
        )
        findings.append(Finding("below_probe", "finetune", message))
    details = {
        "format": FORMAT,
        "classes": rows.classes.tolist(),
        "grouped": rows.groups is not None,
        "settings": settings.model_dump(),
        "finetune_verdict": asdict(verdict),
        "regimes": regimes,
    }
    return details, findings


def evaluate_model(
    val: Logits, test: Logits | None, params: Params
) -> tuple[Assessment, list[dict[str, Any]]]:
    """Calibrate and assess one model from outside the pipeline. Gives its findings too."""
    calibration = Calibration.fit(val, params.decision)
    assessment = assess(calibration, val, test, params.calibration)
    held_out = [] if test is None else held_out_findings(assessment, test, None)
    return assessment, [asdict(finding) for finding in (*calibration.findings, *held_out)]


def merged(earlier: Iterable[dict[str, Any]], new: Iterable[Finding]) -> list[dict[str, Any]]:
    """Earlier stages' findings, then the new ones whose code and regime are not there yet."""
    findings = list(earlier)
    for finding in new:
        if not any((f["code"], f["regime"]) == (finding.code, finding.regime) for f in findings):
            findings.append(asdict(finding))
    return findings


def headline(assessment: Assessment) -> dict[str, Any]:
    splits: list[str] = [split for split in ("val", "test") if split in assessment]
    figures = {split: {name: assessment[split][name] for name in HEADLINE} for split in splits}
    return {"temperature": assessment["temperature"], **figures}


def summary(details: Details) -> dict[str, Any]:
    figures = {}
    for regime, assessment in details["regimes"].items():
        verdict = assessment["test"]["calibration_verdict"]["verdict"]
        figures[regime] = headline(assessment) | {"calibration_verdict": verdict}
    figures["finetune"]["verdict"] = details["finetune_verdict"]["verdict"]
    return figures


def compact_json(value: Any) -> str:
    """JSON with each list of numbers on one line, so that a diff of it stays readable."""
    return re.sub(r'\[\n[^\[\]{}"]*\]', lambda found: "".join(found[0].split()), to_json(value))


def training_csv(history: list[dict[str, float]]) -> str:
    return _csv(EPOCH_COLUMNS, ([epoch[name] for name in EPOCH_COLUMNS] for epoch in history))


def reliability_csv(details: Details) -> str:
    """The calibrated fine-tune on held-out data."""
    curve = details["regimes"]["finetune"]["test"]["after"]["reliability"]
    return _csv(list(curve), zip(*curve.values(), strict=True))


def _csv(header: Sequence[str], rows: Iterable[Sequence[float]]) -> str:
    lines = [header, *([str(round(number, DECIMALS)) for number in row] for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines)
