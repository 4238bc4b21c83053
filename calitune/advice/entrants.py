"""Which backbones enter the race, and at which sizes: the largest that the budget allows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median_low

from calitune.advice.race import Entrant
from calitune.advice.timing import Speed, time_a_pass
from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.network.classifier import Classifier
from calitune.network.inference import folded
from calitune.params.model import ModelParams
from calitune.records.dataset import DatasetInfo

CANDIDATES = ("timm:resnet18.a1_in1k", "hf:facebook/dinov2-small", "timm:resnet50.a1_in1k")
SIZES = (64, 96, 128, 160, 192, 224)

Fits = Callable[[Classifier, Speed], bool]


def enter(params: ModelParams, info: DatasetInfo, size: int, seed: int) -> Entrant:
    sized = info.replace(preprocessing=info.preprocessing.replace(size=size))
    with progress.shown(None):  # that a size is rounded to whole patches shows in the results
        model = Classifier.create(params, sized, seed).place()
    an_image = time_a_pass(folded(model))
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
