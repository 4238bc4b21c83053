"""A bundle as one ONNX file, with normalisation, calibration and familiarity inside the graph."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calitune.core.errors import CalituneError, reason
from calitune.core.files import atomic
from calitune.network.classifier import Classifier
from calitune.records.bundle import Bundle
from calitune.records.calibration import Calibration
from calitune.serving.bundle import open_bundle, read_statistics
from calitune.serving.on_torch import Scorer

TOLERANCE = 1e-4
DISTANCE_TOLERANCE = 1e-2  # relative; a distance is the difference of two large sums
DETAILS = ("label", "confidence", "refer", "unfamiliar", "set")


class Decider(nn.Module):
    """`calibration.decisions.decide`, in the operators that a graph can hold."""

    def __init__(self, scorer: Scorer, bundle: Bundle) -> None:
        super().__init__()
        calibration, thresholds = bundle.calibration, bundle.calibration.thresholds
        self.scorer, self.temperature = scorer, calibration.temperature
        self.offsets = torch.tensor(calibration.offsets or 0.0)
        self.weights = torch.tensor(label_weights(calibration))
        self.referral = np.inf if thresholds.referral is None else thresholds.referral
        self.in_set = torch.tensor(thresholds.conformal_by_class or thresholds.conformal or 0.0)
        self.far = bundle.familiarity.threshold if bundle.familiarity else np.inf

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, distances = self.scorer(images)
        probabilities = (logits / self.temperature + self.offsets).softmax(1)
        label = (probabilities * self.weights).argmax(1)
        confidence = probabilities.gather(1, label[:, None])[:, 0]
        unfamiliar = distances > self.far
        refer = (confidence < self.referral) | unfamiliar
        in_set = probabilities >= self.in_set
        return probabilities, label, confidence, refer, unfamiliar, in_set, logits, distances


def label_weights(calibration: Calibration) -> list[float]:
    """Under every rule, the label is the class whose probability times its weight is largest."""
    rule = calibration.targets.rule
    if rule == "most_probable":
        return [1.0 for _ in calibration.frequencies]
    if rule == "balanced":
        return [1 / frequency for frequency in calibration.frequencies]
    # p >= t is p (1 - t) >= (1 - p) t. The rule gives a tie to the positive class, so t yields a
    # little: it is some validation row's own p, which a copy of that image would tie with.
    least = (calibration.thresholds.sensitivity or 0.0) * (1 - 1e-6) - 1e-30
    return [least, 1 - least] if calibration.positive == 1 else [1 - least, least]


def export_onnx(folder: Path, target: Path, details: bool = False) -> Bundle:
    """The graph maps `images`, uint8 (N, size, size, 3), to `probabilities` (N, K)."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise CalituneError("export needs ONNX: install calitune's `onnx` extra.")
    from calitune.serving.on_onnx import DISTANCES, LOGITS

    bundle = open_bundle(folder)
    scorer = Scorer(Classifier.load(folder), read_statistics(folder, bundle))
    decider = Decider(scorer, bundle).eval()
    size = bundle.preprocessing.size
    noise = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
    program = _traced(decider, noise[:2], ["probabilities", *DETAILS, LOGITS, DISTANCES])

    graph = program.model.graph
    # The rest stay in the graph as inner tensors, where `Predictor` finds them by name.
    while len(graph.outputs) > (1 + len(DETAILS) if details else 1):
        graph.outputs.pop()
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    program.model.metadata_props.update(
        classes=json.dumps(bundle.classes),
        preprocessing=bundle.preprocessing.model_dump_json(),
        referral_threshold=json.dumps(bundle.calibration.thresholds.referral),
        rule=json.dumps(bundle.calibration.targets.rule),
        label_weights=json.dumps(label_weights(bundle.calibration)),
        bundle=bundle.model_dump_json(),
    )
    with atomic(target) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
        _verify(scratch, decider, noise)
    return bundle


def _traced(decider: Decider, images: np.ndarray, outputs: list[str]) -> Any:
    try:
        with _quietly():
            return torch.onnx.export(
                decider,
                (torch.from_numpy(images),),
                input_names=["images"],
                output_names=outputs,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CalituneError(f"PyTorch cannot export this backbone: {reason(error)}") from None


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own workings, which a user cannot change."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@torch.no_grad()
def _verify(graph: Path, decider: Decider, images: np.ndarray) -> None:
    """As `Predictor` runs it, and at another batch size than the traced one."""
    from calitune.serving.on_onnx import OnnxEngine

    engine = OnnxEngine(graph)
    scored = engine.score(images)
    probabilities, *_, distances = (part.numpy() for part in decider(torch.from_numpy(images)))
    error = np.abs(scored.decisions(engine.bundle).probabilities - probabilities).max()
    if not error <= TOLERANCE:
        raise CalituneError(f"the exported graph differs from the model by {error:.1g}.")
    if not np.allclose(scored.distances, distances, rtol=DISTANCE_TOLERANCE):
        raise CalituneError("the exported graph's distances differ from the model's.")
