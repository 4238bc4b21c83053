"""An exported file, run by ONNX Runtime. Nothing here needs torch, or the onnx package."""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime

from calitune.bundle import Bundle
from calitune.core.errors import CalituneError, reason
from calitune.core.records import parse
from calitune.core.shape import Shape
from calitune.dataset.pixels.images import thread_count
from calitune.familiarity.mahalanobis import unmeasured
from calitune.migrations import bundles as migrations
from calitune.prediction.engine import Scored

# The graph's own names for some of its inner tensors.
LOGITS = "calitune_logits"
NOVELTY = {part: f"calitune_{part}" for part in ("distances", "ratios", "nearest")}
PIXELS_PER_BATCH = 2**17


class OnnxEngine:
    has_gradients = False

    def __init__(self, path: Path, threads: int | None = None) -> None:
        if not path.is_file():
            raise CalituneError(f"there is no file {path}.")
        content = path.read_bytes()
        self._has_logits = LOGITS.encode() in content
        self._novelty = {part: name for part, name in NOVELTY.items() if name.encode() in content}
        if self._has_logits:
            content += _as_outputs(LOGITS, *self._novelty.values())
        try:
            self._session = open_session(content, threads)
        except Exception as error:  # ONNX Runtime's errors share no class
            raise CalituneError(f"{path} is damaged, or no ONNX file: {reason(error)}") from None
        metadata = self._session.get_modelmeta().custom_metadata_map
        if "bundle" in metadata and not self._has_logits:
            raise CalituneError(f"{path} was changed after its export, and has lost its logits.")
        try:
            if self._has_logits:
                stored = json.loads(metadata["bundle"])
            else:
                stored = migrations.bundle_of_first_graph(metadata)
        except (KeyError, TypeError, ValueError):
            raise CalituneError(f"{path} is damaged, or is not from `calitune export`.") from None
        self.bundle = parse(Bundle, migrations.bundle(stored), path)
        self.batch_size = batch_size(self.bundle.preprocessing.size)

    def score(self, pictures: np.ndarray) -> Scored:
        if self._has_logits:
            names = [LOGITS, *self._novelty.values()]
            logits, *parts = self._session.run(names, {"images": pictures})
            measured = dict(zip(self._novelty, parts, strict=True))
            return Scored(logits, unmeasured(len(logits))._replace(**measured))
        [probabilities] = self._session.run(None, {"images": pictures})
        logits = migrations.logits_of_first_graph(probabilities)
        return Scored(logits, unmeasured(len(logits)))

    def heat(self, pictures: np.ndarray, labels: np.ndarray) -> np.ndarray:
        raise CalituneError("heatmaps need gradients: give the bundle's folder, not an .onnx file.")


def batch_size(size: Shape) -> int:
    """Images per batch. The graph may enlarge small ones, which then fill more memory."""
    return max(1, PIXELS_PER_BATCH // max(size.area, 64**2))


def open_session(content: bytes, threads: int | None = None) -> onnxruntime.InferenceSession:
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()  # the caller may have imported it before calitune
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or thread_count()
    options.log_severity_level = 4  # what goes wrong is raised, and need not be printed too
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _as_outputs(*names: str) -> bytes:
    """Bytes to append to a serialised model, which make these inner tensors outputs too.

    Protocol Buffers merge messages that follow one another, and append to their lists.
    """

    def field(number: int, content: bytes) -> bytes:
        assert len(content) < 128, "a longer field's length takes two bytes"
        return bytes([number << 3 | 2, len(content)]) + content

    graph, output, name = 7, 12, 1  # the fields' numbers in onnx.proto
    return b"".join(field(graph, field(output, field(name, each.encode()))) for each in names)
