"""A bundle as one ONNX file, with normalisation, calibration and familiarity inside the graph.

The graph is traced in two halves, which meet at the features, so that the first can be quantised.
"""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from calitune.bundle import Bundle, open_bundle, read_card, read_statistics
from calitune.core.errors import CalituneError, reason
from calitune.core.files import atomic
from calitune.decisions.decide import TASK_DECIDERS
from calitune.network.classifier import Classifier
from calitune.prediction.on_onnx import LOGITS, NOVELTY, OnnxEngine
from calitune.prediction.on_torch import Scorer

DETAILS = ("label", "confidence", "refer", "unfamiliar", "set")

TOLERANCE = 1e-4
DISTANCE_TOLERANCE = 1e-2  # relative; a distance is the difference of two large sums
PREFIX = "network/"  # of the first half's names


class Decider(nn.Module):
    """Maps features to the probabilities, then DETAILS, then the logits and their `Novelty`."""

    def __init__(self, scorer: Scorer, bundle: Bundle) -> None:
        super().__init__()
        calibration = bundle.calibration
        self.scorer, self.temperature = scorer, calibration.temperature
        self.scales = torch.tensor(calibration.scales or 1.0)
        self.offsets = torch.tensor(calibration.offsets or 0.0)
        self.is_unfamiliar = bundle.is_unfamiliar
        self.for_task = TASK_DECIDERS[bundle.task_name](calibration)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        logits, novelty = self.scorer(features)
        calibrated = self.scales * logits / self.temperature + self.offsets
        decided = self.for_task.in_graph(torch, calibrated)
        unfamiliar = self.is_unfamiliar(novelty)
        refer = decided.unsure | unfamiliar
        details = decided.labels, decided.confidence, refer, unfamiliar, decided.sets
        return decided.probabilities, *details, logits, *novelty


class _Embedder(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.embed(images)


def export_onnx(folder: Path, target: Path, details: bool = False) -> Bundle:
    """The graph maps `images`, uint8 (N, height, width, 3), to `probabilities` (N, K)."""
    bundle, model = open_bundle(folder), Classifier.load(folder, read_card(folder))
    scorer = Scorer(model, read_statistics(folder, bundle))
    write_graph(target, trace_network(model, bundle), model.embed, scorer, bundle, details)
    return bundle


def trace_network(model: Classifier, bundle: Bundle) -> onnx.ModelProto:
    """The first half: from `images` to the `features` of every stage."""
    return _traced(_Embedder(model), _noise(bundle, 2), "images", ["features"])


def write_graph(
    target: Path,
    network: onnx.ModelProto,
    embed: Callable[[Tensor], Tensor],
    scorer: Scorer,
    bundle: Bundle,
    details: bool = False,
) -> None:
    """Add the second half to `network`, which must give the features that `embed` gives."""
    decider, noise = Decider(scorer, bundle), _noise(bundle, 3)
    with torch.no_grad():
        features = embed(noise)
    names = ["probabilities", *DETAILS, LOGITS, *NOVELTY.values()]
    rest = _traced(decider, features[:2], "features", names)
    whole = onnx.compose.merge_models(
        network, rest, [("features", "features")], prefix1=PREFIX, producer_name="calitune"
    )
    for node in whole.graph.node:
        node.input[:] = ["images" if name == f"{PREFIX}images" else name for name in node.input]
    whole.graph.input[0].name = "images"
    # The others stay in the graph as inner tensors, where `Predictor` finds them by name.
    del whole.graph.output[1 + len(DETAILS) if details else 1 :]
    metadata = {
        "model": json.dumps(bundle.id),
        "classes": json.dumps(bundle.classes),
        "preprocessing": bundle.preprocessing.model_dump_json(),
        "referral_threshold": json.dumps(bundle.calibration.safe_confidence),
        "least_confidence": json.dumps(bundle.calibration.least_confidence),
        "ruled_out_below": json.dumps(bundle.calibration.thresholds.ruled_out),
        "rule": json.dumps(bundle.calibration.decision.rule),
        **{key: json.dumps(values) for key, values in decider.for_task.graph_metadata().items()},
        "bundle": bundle.model_dump_json(),
    }
    onnx.helper.set_model_props(whole, metadata)
    with atomic(target) as scratch:
        scratch.write_bytes(whole.SerializeToString())
        _verify(OnnxEngine(scratch), noise, decider, features)


def _noise(bundle: Bundle, count: int) -> Tensor:
    shape = (count, *bundle.preprocessing.size, 3)
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def _traced(module: nn.Module, batch: Tensor, name: str, outputs: list[str]) -> onnx.ModelProto:
    try:
        # A fused attention kernel's strides stop the exporter on Swin.
        with quietly("torch.onnx"), sdpa_kernel(SDPBackend.MATH):
            program = torch.onnx.export(
                module.eval(),
                (batch,),
                input_names=[name],
                output_names=outputs,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CalituneError(f"PyTorch cannot export this backbone: {reason(error)}") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    return program.model_proto


@contextmanager
def quietly(logger_name: str) -> Iterator[None]:
    """Silence the exporter's and the quantiser's warnings, which a user cannot act on."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@torch.no_grad()
def _verify(engine: OnnxEngine, images: Tensor, decider: Decider, features: Tensor) -> None:
    """Check the graph against the model, at another batch size than the traced one."""
    scored = engine.score(images.numpy())
    probabilities, *_, distances, ratios, _ = (part.numpy() for part in decider(features))
    error = np.abs(scored.decisions(engine.bundle).probabilities - probabilities).max()
    if not error <= TOLERANCE:
        raise CalituneError(f"the exported graph differs from the model by {error:.1g}.")
    if not np.allclose(scored.novelty[:2], (distances, ratios), rtol=DISTANCE_TOLERANCE):
        raise CalituneError("the exported graph's distances differ from the model's.")
