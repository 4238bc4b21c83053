"""A bundle as one ONNX file, with normalisation and calibration inside the graph."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from calitune.core.errors import CalituneError
from calitune.core.files import atomic
from calitune.network.backbones.base import first_line
from calitune.network.classifier import Classifier
from calitune.serving.bundle import Bundle

TOLERANCE = 1e-4


class Calibrated(nn.Module):
    def __init__(self, model: Classifier, temperature: float) -> None:
        super().__init__()
        self.model, self.temperature = model, temperature

    def forward(self, images: Tensor) -> Tensor:
        return (self.model(images) / self.temperature).softmax(1)


def export_onnx(folder: Path, target: Path) -> None:
    """The graph maps `images`, uint8 (N, size, size, 3), to `probabilities` (N, K)."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise CalituneError("export needs ONNX: install calitune's `onnx` extra.")
    bundle = Bundle.open(folder)
    model = Calibrated(Classifier.load(folder), bundle.calibration.temperature).eval()
    size = bundle.preprocessing.size
    noise = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (torch.from_numpy(noise[:2]),),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CalituneError(f"PyTorch cannot export this backbone: {first_line(error)}") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    program.model.metadata_props.update(
        classes=json.dumps(bundle.classes),
        preprocessing=json.dumps(asdict(bundle.preprocessing)),
        referral_threshold=json.dumps(bundle.calibration.thresholds.referral),
    )
    with atomic(target) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
        _verify(scratch, model, noise)


@torch.no_grad()
def _verify(graph: Path, model: Calibrated, images: np.ndarray) -> None:
    """At another batch size than the traced one, which shows that the size is free."""
    from onnxruntime import InferenceSession

    [got] = InferenceSession(graph, providers=["CPUExecutionProvider"]).run(
        None, {"images": images}
    )
    error = np.abs(got - model(torch.from_numpy(images)).numpy()).max()
    if not error <= TOLERANCE:
        raise CalituneError(f"the exported graph differs from the model by {error:.1g}.")
