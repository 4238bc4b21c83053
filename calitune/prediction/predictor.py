"""Calibrated predictions from a bundle or an exported file, on any number of images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import numpy as np

from calitune.core.errors import CalituneError
from calitune.dataset.pixels.images import Picture, threaded_map, try_loading
from calitune.network.overlays import hottest, overlay
from calitune.prediction.engine import Engine
from calitune.prediction.inputs import AnyPath, Images, Named, One, gather, gather_runs

if TYPE_CHECKING:
    from torch import nn

    from calitune.prediction.on_torch import TorchEngine


@dataclass(frozen=True)
class Prediction:
    """For an unreadable image, `error` says why, there is no label, and `refer` is true."""

    path: str
    label: str | None = None  # by the bundle's rule; several are joined with |
    confidence: float | None = None  # the probability of that label
    refer: bool = True  # whether a person should decide
    probabilities: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    reason: Literal["unsure", "unfamiliar"] | None = None  # why it is referred
    set: list[str] = field(default_factory=list)  # the conformal prediction set
    distance: float | None = None  # Mahalanobis, from the training images, if it is measured
    unlike: str | None = None  # how the file differs from the training files, which refers it
    converted: str | None = None  # what was done to make it like them
    heatmap: np.ndarray | None = field(default=None, compare=False, repr=False)  # uint8 RGB
    # `distance` over the mean distance to all classes: near 1 if no class fits better than another.
    distance_ratio: float | None = None
    nearest_mean: int | None = None  # the index of the nearest class mean
    hottest: tuple[int, int] | None = None  # with a heatmap: its peak's x and y in the file
    model: str | None = None  # the bundle's id


class Predictor:
    """A bundle's folder or an exported .onnx file, loaded. It needs no network and no project."""

    def __init__(self, bundle: AnyPath) -> None:
        self._engine = load_engine(Path(bundle))
        self.classes = list(self._engine.bundle.classes)
        self.model = self._engine.bundle.id

    def predict(self, paths: Images, *, heatmaps: bool = False) -> Iterator[Prediction]:
        """A prediction for each image, in order, as they come.

        It takes paths of files, folders and .npz files, open binary files, the bytes of image
        files, Pillow images, arrays, and a DataFrame with a column `path` or `image`. What is in
        memory is copied, so the caller may reuse it.
        A generator that has to wait for its images gets each answer before it is asked for more.
        """
        runs = gather_runs(paths, self._engine.bundle.preprocessing.band_counts)
        return (each for run in runs for each in predictions_of(self._engine, run, heatmaps))

    def predict_one(self, image: One, *, heatmaps: bool = False) -> Prediction:
        """The prediction for one image, in any form that `predict` takes."""
        images = list(islice(gather(image, self._engine.bundle.preprocessing.band_counts), 2))
        if len(images) != 1:
            given = "several. Use `predict`" if images else "none"
            raise CalituneError(f"`predict_one` takes one image, and was given {given}.")
        return next(predictions_of(self._engine, images, heatmaps))

    def embed(self, images: Images) -> np.ndarray:
        """(N, D) the features that the head reads, for whatever `predict` takes.

        An image that cannot be read raises an error, so that the rows match the images.
        """
        engine, preprocessing = self._on_torch("`embed`"), self._engine.bundle.preprocessing

        def pixels(image: Named) -> np.ndarray:
            if isinstance(picture := try_loading(image.source, preprocessing), CalituneError):
                raise CalituneError(f"{image.name} cannot be read: {picture}.")
            return picture.pixels

        loaded = threaded_map(pixels, gather(images, preprocessing.band_counts))
        parts = [np.empty((0, engine.model.width), np.float32)]
        while batch := list(islice(loaded, engine.batch_size)):
            parts.append(engine.embed(np.stack(batch)))
        return np.concatenate(parts)

    @cached_property
    def module(self) -> "nn.Module":
        """A copy of the model on the CPU, from uint8 (N, H, W, 3) pictures to calibrated logits."""
        return self._on_torch("`module`").calibrated_module()

    def _on_torch(self, what: str) -> "TorchEngine":
        if not self._engine.has_gradients:
            raise CalituneError(f"{what} needs the bundle's folder, not an .onnx file.")
        return cast("TorchEngine", self._engine)


def predictions_of(
    engine: Engine, images: Iterable[Named], heatmaps: bool = False
) -> Iterator[Prediction]:
    preprocessing = engine.bundle.preprocessing
    loaded = threaded_map(
        lambda image: (image.name, try_loading(image.source, preprocessing)), images
    )
    while batch := list(islice(loaded, engine.batch_size)):
        readable = [(name, picture) for name, picture in batch if isinstance(picture, Picture)]
        predicted = predict_batch(engine, readable, heatmaps)
        for name, picture in batch:
            failed = isinstance(picture, CalituneError)
            yield Prediction(name, error=str(picture)) if failed else next(predicted)


def predict_batch(
    engine: Engine, batch: list[tuple[str, Picture]], heatmaps: bool = False
) -> Iterator[Prediction]:
    bundle = engine.bundle
    pixels = np.stack([picture.pixels for _, picture in batch])
    scored = engine.score(pixels)
    decisions, novelty = scored.decisions(bundle), scored.novelty
    unfamiliar = bundle.is_unfamiliar(novelty)
    has_ratios = bundle.familiarity is not None and bundle.familiarity.reference is not None
    labels = bundle.task.as_text(decisions.labels)
    shown = bundle.task.leading_class(decisions.labels, decisions.probabilities)
    heat = engine.heat(pixels, shown) if heatmaps else None
    for row, (name, picture) in enumerate(batch):
        reason: Literal["unsure", "unfamiliar"] | None = None
        # The confidence of an unfamiliar image means little, so that reason comes first.
        if unfamiliar[row] or picture.unlike:
            reason = "unfamiliar"
        elif decisions.unsure[row]:
            reason = "unsure"
        probabilities = decisions.probabilities[row].tolist()
        heatmap = peak = None
        if heat is not None:
            size, fit = bundle.preprocessing.size, bundle.preprocessing.fit
            heatmap = overlay(picture.pixels, heat[row], picture.own if fit == "squash" else None)
            peak = hottest(heat[row], size, picture.own or size, fit)
        yield Prediction(
            path=name,
            label=labels[row],
            confidence=float(decisions.confidence[row]),
            refer=reason is not None,
            probabilities=dict(zip(bundle.classes, probabilities, strict=True)),
            reason=reason,
            set=list(compress(bundle.classes, decisions.sets[row])),
            distance=float(novelty.distances[row]) if bundle.familiarity else None,
            unlike=picture.unlike,
            converted=picture.converted,
            heatmap=heatmap,
            distance_ratio=float(novelty.ratios[row]) if has_ratios else None,
            nearest_mean=int(novelty.nearest[row]) if has_ratios else None,
            hottest=peak,
            model=bundle.id,
        )


def load_engine(path: Path) -> Engine:
    """A folder runs on torch, and an exported file on ONNX Runtime. Only that one is imported."""
    is_graph = path.suffix.lower() == ".onnx" and not path.is_dir()
    try:
        if is_graph:
            from calitune.prediction.on_onnx import OnnxEngine

            return OnnxEngine(path)
        from calitune.prediction.on_torch import TorchEngine

        return TorchEngine(path)
    except ModuleNotFoundError as error:
        fix = "calitune's `onnx` extra" if is_graph else "all of calitune, or use an exported .onnx"
        raise CalituneError(f"{path} needs {error.name}: install {fix}.") from None
