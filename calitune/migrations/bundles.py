"""Bundles and ONNX files of earlier releases, as the plain values of today's records.

bundle.json  1 (0.1.0)  2 (0.2.0)  3 (0.3.0)
calibration  1          2          2
model.json   1          2          2
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from calitune.core import progress
from calitune.core.errors import abridge


def _format_of(values: Any) -> int:
    """0 for damaged values, which validation then names."""
    found = values.get("format") if isinstance(values, dict) else None
    return found if isinstance(found, int) else 0


def bundle(values: Any) -> Any:
    if not 0 < _format_of(values) < 4:
        return values
    # A model goes on getting its pixels from the readers that it was trained with.
    preprocessing = values.get("preprocessing")
    if isinstance(preprocessing, dict):
        preprocessing = {"window": "bits", "revision": 1} | preprocessing
    parts = {"preprocessing": preprocessing, "calibration": calibration(values.get("calibration"))}
    provenance = values.get("provenance")
    weights = provenance.get("weights_sha256") if isinstance(provenance, dict) else None
    return values | parts | {"format": 4, "id": f"w{str(weights)[:12]}" if weights else ""}


def calibration(values: Any) -> Any:
    """Fields were only added. Findings stay as they were stored, with a message and no facts."""
    return values | {"format": 3} if 0 < _format_of(values) < 3 else values


def card(values: Any) -> Any:
    """Format 1 had one label per image and a head on the last stage, which are the defaults.

    A stored model keeps its outputs, so it resizes and pools as it did.
    """
    if not 0 < _format_of(values) < 3 or not isinstance(values.get("backbone"), dict):
        return values
    backbone = values["backbone"] | {"resample": "bilinear", "all_tokens": True}
    return values | {"backbone": backbone, "format": 3}


def bundle_to_recalibrate(values: Any) -> Any:
    """As `bundle`, but with the prevalences that 0.2.0's `recalibrate` lost estimated again.

    It recorded a class that a site lacked as one image. Prediction keeps those values, so that such
    a bundle gives the labels that it always gave.
    """
    is_affected = _format_of(values) == 2 and values.get("task_name") == "single"
    values = bundle(values)
    steps = values["provenance"]["recalibrations"] if is_affected else []
    if not (images := [step["images"] for step in steps if step["method"] == "labelled"]):
        return values
    tilt = np.exp(values["calibration"]["offsets"] or 0.0)
    of_logits = np.array(values["calibration"]["frequencies"]) / tilt
    lost = of_logits / of_logits.sum() < 1.5 / images[-1]
    if lost.all() or not lost.any():
        return values
    progress.say(
        "An earlier recalibration lost the prevalence of "
        f"{abridge(np.array(values['classes'])[lost])}. It is taken to be that of an average class "
        "in training. If it was not, start from the bundle that training made."
    )
    mended = np.where(lost, of_logits[~lost].mean(), of_logits) * tilt
    frequencies = {"frequencies": (mended / mended.sum()).tolist()}
    return values | {"calibration": values["calibration"] | frequencies}


def bundle_of_first_graph(metadata: Mapping[str, str]) -> Any:
    """A graph of 0.1.0 has its temperature inside, and kept only the referral's threshold."""
    classes = json.loads(metadata["classes"])
    none = {"referral": None, "conformal": None, "sensitivity": None}
    return {
        "format": 1,
        "classes": classes,
        "preprocessing": json.loads(metadata["preprocessing"]),
        "calibration": {
            "temperature": 1.0,
            "outcome": "minimum",
            "val_nll": 0.0,
            "targets": {},
            "thresholds": none | {"referral": json.loads(metadata["referral_threshold"])},
            "uncalibrated_thresholds": none,
            "frequencies": [1 / len(classes) for _ in classes],
            "positive": 1 if len(classes) == 2 else None,
            "findings": [],
        },
        "provenance": {
            **dict.fromkeys(["regime", "backbone", "weights_sha256"], ""),
            "pretrained": False,
            "training": {},
            "calibrated_val_nll": {},
            "versions": {"calitune": "0.1.0"},
        },
    }


def logits_of_first_graph(probabilities: np.ndarray) -> np.ndarray:
    """A graph of 0.1.0 gives only its probabilities."""
    return np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
