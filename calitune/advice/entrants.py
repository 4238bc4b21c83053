"""Which backbones enter the race, and at which sizes: the largest that the budget allows."""

from collections.abc import Callable, Iterator, Sequence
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


def at_largest_sizes(
    params: ModelParams,
    info: DatasetInfo,
    seed: int,
    sizes: Sequence[int],
    conditions: Sequence[Fits],
) -> Iterator[Entrant]:
    """For each of the `conditions`, this backbone at the largest size that meets it, if any."""
    try:
        timed = enter(params, info, median_low(sizes), seed)
    except CalituneError:  # some networks take only the size that they were trained at
        timed = enter(params, info, max(sizes), seed)
    speeds = [timed.speed.at(size) for size in sorted(sizes, reverse=True)]
    largest = [next((s.size for s in speeds if fits(timed.model, s)), None) for fits in conditions]
    for size in dict.fromkeys(filter(None, largest)):
        with suppress(CalituneError):  # as above
            yield timed if size == timed.speed.size else enter(params, info, size, seed)
