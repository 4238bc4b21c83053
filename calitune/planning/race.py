"""Racing backbones and image sizes as quick probes, on ever larger samples of the pool."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np
from PIL import Image
from scipy.optimize import minimize_scalar

from calitune.core import progress
from calitune.core.dataset import DatasetInfo
from calitune.core.errors import CalituneError
from calitune.core.outputs import Outputs
from calitune.core.split import Split
from calitune.network.classifier import Classifier
from calitune.network.inference import features_of, fuse_batchnorm
from calitune.network.params import DEFAULT_BACKBONE, RESNET_18, ModelParams
from calitune.planning.timing import Speed, time_a_pass
from calitune.probe.ridge import as_head_reads, fresh_probe

FIRST_SAMPLE = 100
LARGEST_SAMPLE = 1600  # the closed form's time grows with its cube
PENALTIES = (0.1, 1.0)
FAR = 0.85  # the loss of a head on every backbone stage, at most, over that of a head on the last

# The likeliest winners come first, since a short race has no time for the others.
CANDIDATES = (
    DEFAULT_BACKBONE,
    "timm:vit_small_patch14_dinov2.lvd142m",
    "timm:efficientnet_b0.ra_in1k",
    RESNET_18,
    "timm:resnet50.a1_in1k",
)
FOR_PHONES = "timm:mobilenetv3_small_100.lamb_in1k"
SIZES = (64, 80, 96, 112, 128, 160, 192, 224)

Fits = Callable[[Classifier, Speed], bool]


@dataclass(frozen=True)
class Trial:
    """A quick probe's result, each row judged by a head that did not see it."""

    outputs: Outputs
    nll: float  # calibrated
    last_stage_nll: float

    @property
    def domain(self) -> str:
        """Top features that suit the images leave the earlier backbone stages little to add."""
        return "far" if self.nll < FAR * self.last_stage_nll else "near"


@dataclass(eq=False)
class Entrant:
    """One backbone at one size. It keeps its features, so no image passes through it twice."""

    model: Classifier
    speed: Speed
    features: dict[int, np.ndarray] = field(default_factory=dict)  # by row of the pool
    trial: Trial = field(init=False)

    @property
    def name(self) -> str:
        return f"{self.model.card.backbone.name} at {self.speed.size} px"

    def run(self, split: Split, count: int, stages: str) -> None:
        """`stages` is `model.features`."""
        rows = split.sample_indices(count).tolist()
        if new := [row for row in rows if row not in self.features]:
            size, fast = (self.speed.size,) * 2, fuse_batchnorm(self.model)
            pictures = [np.asarray(Image.fromarray(split.images[row]).resize(size)) for row in new]
            started = time.perf_counter()
            self.features.update(zip(new, features_of(fast, np.stack(pictures)), strict=True))
            an_image = (time.perf_counter() - started) / len(new)
            self.speed = replace(self.speed, an_image=an_image)
        features = np.array([self.features[row] for row in rows])
        self.trial = _try_heads(self.model, features, split.take(np.array(rows)), stages)


def first_sample(split: Split, classes: int) -> int:
    return min(len(split), LARGEST_SAMPLE, max(FIRST_SAMPLE, 4 * classes))


def race(
    entrants: Sequence[Entrant],
    split: Split,
    stages: str,
    rank: Callable[[Entrant], tuple[float, float]],
    deadline: float,
    shrink: Callable[[Entrant], Entrant | None] = lambda entrant: None,
) -> list[Entrant]:
    """The entrants, the best first. After a round the better half goes on, with twice the images.

    `rank` gives by how much an entrant is too slow, and its loss. Where the lowest loss proves too
    slow, `shrink` is asked for a smaller size that is not. `deadline` is a time of
    `time.perf_counter`, after which no round starts but the first.
    """
    running, dropped = list(entrants), list[Entrant]()
    count = first_sample(split, len(entrants[0].model.card.classes))
    while True:
        for entrant in running:
            entrant.run(split, count, stages)
        ranks = {entrant: rank(entrant) for entrant in running}
        strongest = min(running, key=lambda entrant: ranks[entrant][1])
        too_slow, _ = ranks[strongest]
        if too_slow and (smaller := shrink(strongest)) and smaller not in running + dropped:
            smaller.run(split, count, stages)
            running.append(smaller)
        running.sort(key=rank)
        half = math.ceil(len(running) / 2)
        running, dropped = running[:half], running[half:] + dropped
        more = min(2 * count, len(split), LARGEST_SAMPLE) - count
        next_round = more * sum(entrant.speed.an_image for entrant in running)
        if len(running) == 1 or more <= 0 or time.perf_counter() + next_round > deadline:
            return running + dropped
        count += more


def _try_heads(model: Classifier, features: np.ndarray, sample: Split, stages: str) -> Trial:
    best = {}
    for name in ("last", "all"):
        values = as_head_reads(model.card, features, name)
        tried = [fresh_probe(values, sample, model.card.task, penalty) for penalty in PENALTIES]
        best[name] = min(((_calibrated_nll(o), o) for o in tried), key=lambda pair: pair[0])
    choice = min(best, key=lambda name: best[name][0]) if stages == "auto" else stages
    nll, outputs = best[choice]
    return Trial(outputs, nll, last_stage_nll=best["last"][0])


def _calibrated_nll(outputs: Outputs) -> float:
    def loss(log_temperature: float) -> float:
        return float(outputs.nll(math.exp(log_temperature)).mean())

    return float(minimize_scalar(loss, bounds=(-3, 3), method="bounded").fun)


def enter(params: ModelParams, info: DatasetInfo, size: int, seed: int) -> Entrant:
    sized = info.replace(preprocessing=info.preprocessing.replace(size=size))
    with progress.shown(None):  # that a size is rounded to whole patches shows in the results
        model = Classifier.create(params, sized, seed).place()
    an_image = time_a_pass(fuse_batchnorm(model))
    return Entrant(model, Speed(model.card.backbone.size, an_image, sum(model.widths)))


class Candidate:
    """One backbone, at any of `sizes`. A size is built and timed only once it seems to fit."""

    def __init__(
        self, params: ModelParams, info: DatasetInfo, seed: int, sizes: Sequence[int]
    ) -> None:
        self.params, self.info, self.seed, self.sizes = params, info, seed, sizes
        self.timed: dict[int, Entrant] = {}
        try:
            self._at(median_low(sizes))
        except CalituneError:  # some networks take only the size that they were trained at
            self._at(max(sizes))

    def largest(self, fits: Fits) -> Entrant | None:
        for size in sorted(self.sizes, reverse=True):
            _, nearest = min((abs(known - size), known) for known in self.timed)
            guide = self.timed[nearest]
            guess = guide.speed if nearest == size else guide.speed.at(size)
            if fits(guide.model, guess):
                with suppress(CalituneError):  # as above
                    entrant = self._at(size)
                    if fits(entrant.model, entrant.speed):
                        return entrant
        return None

    def _at(self, size: int) -> Entrant:
        if size not in self.timed:
            self.timed[size] = enter(self.params, self.info, size, self.seed)
        return self.timed[size]
