"""Static int8 quantisation of the backbone, with all that follows it refitted on its features.

Quantising moves the features, and a head that was trained on the float ones loses several points
of accuracy. A ridge regression onto the float model's logits recovers them. It needs no labels, so
it serves any head and either task.

The remaining error comes mostly from the first layers, whose few channels differ widely in
range and share one scale. So as many of those stay in float as validation shows to be needed.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from onnxruntime import InferenceSession
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn

from calitune.bundle import open_bundle, read_card, read_statistics, with_familiarity
from calitune.core import paths, progress
from calitune.core.card import WEIGHTS
from calitune.core.errors import CalituneError, reason
from calitune.core.files import sha256
from calitune.core.outputs import Outputs, load_features
from calitune.core.pool import Pool
from calitune.core.shape import Shape
from calitune.core.workspace import Workspace
from calitune.decisions.fitting import fit_calibration
from calitune.deployment.export import quietly, trace_network, write_graph
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.shipped import DecidedRows, score_decisions
from calitune.familiarity.mahalanobis import Novelty
from calitune.network.classifier import Classifier
from calitune.network.inference import logits_from
from calitune.prediction.engine import batches_of
from calitune.prediction.on_onnx import OnnxEngine, batch_size, open_session
from calitune.prediction.on_torch import Scorer
from calitune.reporting.tables import decision_figures
from calitune.reporting.terminal import side_by_side

RANGE_IMAGES = 200  # training images that show the quantiser each tensor's range
# Not Concat or ReduceMean: every stage's features would be rounded to one scale.
OF_CONVOLUTIONS = ["Conv", "Add", "Relu", "Clip", "MaxPool"]
FLOAT_PROPORTIONS = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of the layers, from the first; tried in turn
LARGEST_ERROR = 0.08  # of the corrected logits, over their deviation from image to image
PENALTIES = np.logspace(-2, 6, 17)


@dataclass(frozen=True)
class Training:
    """What a project keeps of how its bundle was made. None of it is held out."""

    pool: Pool
    features: np.ndarray  # the float model's, of the pool
    val: Outputs  # out of fold under cross-validation
    fold_features: Sequence[np.ndarray] = ()  # of the pool, from each fold's own fine-tune

    @classmethod
    def of_project(cls, folder: Path) -> "Training":
        """From the project in the working directory, which must have made the bundle `folder`."""
        bundle = open_bundle(folder)
        provenance = bundle.provenance
        if provenance.recalibrations:
            raise CalituneError(
                f"{folder} was recalibrated, and --int8 would calibrate it on the project's own "
                "images again. Export it without --int8."
            )
        weights = paths.model(provenance.regime) / WEIGHTS
        val = paths.logits(provenance.regime, "val")
        features = paths.features(provenance.regime, "pool")
        if missing := [
            path for path in (paths.DATASET, weights, val, features) if not path.exists()
        ]:
            raise CalituneError(
                f"--int8 needs the images that trained the model, and there is no {missing[0]}. "
                "Run it in the bundle's project, after `dvc repro`."
            )
        info, pool = Workspace().dataset(), Workspace().pool()
        by_fold = Workspace().fold_features(provenance.regime)
        training = cls(pool, load_features(features), Outputs.load(val), by_fold)
        is_current = (
            info.preprocessing == bundle.preprocessing
            and len(training.features) == len(pool.split)
            and np.array_equal(training.val.ids, pool.split.ids[pool.validation])
            and sha256(weights) == provenance.weights_sha256
        )
        if not is_current:
            raise CalituneError(
                f"{folder} is not from this project's current data and model. Run `dvc repro`, "
                f"and export {paths.BUNDLE}."
            )
        return training


@dataclass(frozen=True)
class Measured:
    milliseconds: float  # per image, on one thread
    megabytes: float
    val: DecidedRows


@dataclass(frozen=True)
class _Quantised:
    network: onnx.ModelProto
    session: InferenceSession
    features: np.ndarray  # of the pool
    correction: nn.Linear
    val: Outputs

    def embed(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {"images": images.numpy()})[0])


class _Corrected(Scorer):
    correction: nn.Linear

    def forward(self, features: Tensor) -> tuple[Tensor, Novelty[Tensor]]:
        logits, novelty = super().forward(features)
        return logits + self.correction(self.model.head_input(features)), novelty


def export_int8(
    folder: Path, training: Training, target: Path, details: bool = False
) -> tuple[Measured, Measured]:
    """Write the quantised graph, and return the figures of the float one and its own."""
    old, model, pool = (
        open_bundle(folder),
        Classifier.load(folder, read_card(folder)),
        training.pool,
    )
    network = trace_network(model, old)
    int8 = _quantise(network, model, training)
    val, features = int8.val, int8.features
    calibrated = old.replace(
        calibration=fit_calibration(val, old.calibration.decision),
        provenance=old.provenance.replace(quantised=True),
    )
    # As with the logits, each fold's features get their row's quantisation error.
    by_fold = [exact + (features - training.features) for exact in training.fold_features]
    new, statistics = with_familiarity(calibrated, pool, features, model.widths, by_fold)
    scorer = _Corrected(model, statistics)
    scorer.correction = int8.correction
    write_graph(target, int8.network, int8.embed, scorer, new.identified(), details)

    pictures = pool.split.sample(batch_size(old.preprocessing.size)).batch()
    with TemporaryDirectory() as scratch:
        plain = Path(scratch, "float.onnx")
        exact = Scorer(model, read_statistics(folder, old))
        write_graph(plain, network, model.embed, exact, old, details)
        slow, fast = _milliseconds([plain, target], pictures)
        return (
            Measured(
                slow, plain.stat().st_size / 1e6, DecidedRows.of(old.calibration, training.val)
            ),
            Measured(fast, target.stat().st_size / 1e6, DecidedRows.of(new.calibration, val)),
        )


def comparison(exact: Measured, int8: Measured, bins: int) -> str:
    """The two graphs side by side, with a warning for each thing that got worse."""
    task, settings = exact.val.calibrated.task.name, CalibrationParams(bins=bins)
    columns = {
        name: {
            "ms per image, one thread": f"{each.milliseconds:.2f}",
            "megabytes": f"{each.megabytes:.1f}",
            **decision_figures(task, score_decisions(each.val, settings)),
        }
        for name, each in {"float": exact, "int8": int8}.items()
    }
    lines = [side_by_side(f"On {len(exact.val.hits):,} validation images:", columns)]
    changes = {
        "accuracy": int8.val.hits_against(exact.val),
        "NLL": int8.val.nll_against(exact.val),
    }
    if worse := [name for name, change in changes.items() if change.verdict == "worse"]:
        lines.append(f"warning: int8 is significantly worse in {' and '.join(worse)}.")
    else:
        lines.append("int8 shows no statistically significant loss in accuracy or NLL.")
    if int8.val.referred.all() and not exact.val.referred.all():
        lines.append("warning: int8 refers every image: no confidence reaches the target accuracy.")
    if int8.milliseconds > exact.milliseconds:
        lines.append("warning: int8 is slower for this backbone, on this machine.")
    return "\n".join(lines)


def _quantise(network: onnx.ModelProto, model: Classifier, training: Training) -> _Quantised:
    """Quantise, leaving in float the fewest first layers that keep the validation logits close."""
    pool, exact = training.pool, training.val.logits
    pictures = pool.split.take(pool.training).sample(RANGE_IMAGES).batch()
    for proportion in FLOAT_PROPORTIONS:
        quantised = _quantised_graph(network, pictures, proportion)
        session = open_session(quantised.SerializeToString())
        batches = batches_of(pool.split.images, batch_size(Shape.of(pictures.shape[1:])))
        features = np.concatenate([session.run(None, {"images": x})[0] for x in batches])
        correction, val = _fit_correction(model, features, training)
        error = np.linalg.norm(val.logits - exact) / np.linalg.norm(exact - exact.mean(0))
        in_float = f"the first {proportion:.0%} of the layers" if proportion else "no layer"
        progress.say(f"With {in_float} kept in float, the validation logits move by {error:.1%}.")
        if error <= LARGEST_ERROR:
            break
    return _Quantised(quantised, session, features, correction, val)


class _Batches(CalibrationDataReader):
    def __init__(self, pictures: np.ndarray) -> None:
        self.feeds = (
            {"images": x} for x in batches_of(pictures, batch_size(Shape.of(pictures.shape[1:])))
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _nodes_to_quantise(graph: onnx.GraphProto, float_proportion: float) -> list[onnx.NodeProto]:
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in sizes]
    # Where linear layers hold most of the weights, as in a transformer or a ConvNeXt, the residual
    # stream has huge outliers, beside which other values would round to zero. So only the inputs
    # of those layers are quantised, and the residual sums stay in float.
    if 2 * sum(sizes[node.input[1]] for node in nodes) <= sum(sizes.values()):
        nodes = [node for node in graph.node if node.op_type in OF_CONVOLUTIONS]
    layers = [place for place, node in enumerate(nodes) if node.op_type in ("Conv", "MatMul")]
    return nodes[layers[int(float_proportion * len(layers))] :]


def _quantised_graph(
    network: onnx.ModelProto, pictures: np.ndarray, float_proportion: float
) -> onnx.ModelProto:
    nodes = _nodes_to_quantise(network.graph, float_proportion)
    with TemporaryDirectory() as scratch, quietly(""):
        source, target = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        onnx.save(network, source)
        try:
            quantize_static(
                source,
                target,
                _Batches(pictures),
                op_types_to_quantize=sorted({node.op_type for node in nodes}),
                nodes_to_quantize=[node.name for node in nodes],
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
                activation_type=QuantType.QUInt8,
                per_channel=True,
                # Weights of 7 bits. With 8, sums overflow on processors without VNNI, and the
                # graph would answer differently there than where it was calibrated.
                reduce_range=True,
            )
        except Exception as error:  # ONNX Runtime's errors share no class
            raise CalituneError(f"this backbone cannot be quantised: {reason(error)}") from None
        return onnx.load(target)


@torch.no_grad()
def _fit_correction(
    model: Classifier, features: np.ndarray, training: Training
) -> tuple[nn.Linear, Outputs]:
    """A ridge fit to the logits' quantisation error, and the corrected validation logits."""
    pool, inputs = training.pool, model.head_input(torch.from_numpy(features)).numpy()
    residuals = logits_from(model, training.features) - logits_from(model, features)

    def fitted(rows: np.ndarray) -> RidgeCV:
        return RidgeCV(PENALTIES).fit(inputs[rows].astype(np.float64), residuals[rows])

    fits = [fitted(fold.training) for fold in pool.folds]
    errors = [
        fit.predict(inputs[fold.validation]) - residuals[fold.validation]
        for fit, fold in zip(fits, pool.folds, strict=True)
    ]
    # Under cross-validation the model has trained on every row, so its own logits are too sure.
    # The folds' logits are not, and each gets the error that is left in its row.
    left = pool.outputs(errors, training.val.task)
    val = Outputs(training.val.logits + left.logits, left.targets, left.rows, left.task)

    final = fitted(pool.training) if pool.is_cross_validated else fits[0]
    correction = nn.Linear(inputs.shape[1], residuals.shape[1])
    correction.weight.copy_(torch.from_numpy(final.coef_))
    correction.bias.copy_(torch.from_numpy(final.intercept_))
    return correction, val


def _milliseconds(graphs: list[Path], pictures: np.ndarray, rounds: int = 5) -> list[float]:
    """Each graph's best time per image. Rounds are interleaved, so a slow spell hits them all."""
    engines, best = [OnnxEngine(graph, threads=1) for graph in graphs], [np.inf] * len(graphs)
    for _ in range(rounds):
        for place, engine in enumerate(engines):
            start = time.perf_counter()
            engine.score(pictures)
            best[place] = min(best[place], time.perf_counter() - start)
    return [1000 * seconds / len(pictures) for seconds in best]
