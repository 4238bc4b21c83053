"""Whether a poor model may be so because its images were shrunk."""

from collections.abc import Iterator

from calitune.checks.facts import ImagesShrunk
from calitune.core.facts import Facts
from calitune.dataset.census import Census
from calitune.dataset.params import MAX_IMAGE_SIZE
from calitune.evaluation.stored import Evaluation

MUCH = 1.5  # times fewer pixels along a side
POOR = 0.85  # balanced accuracy on validation


def about_resolution(evaluation: Evaluation, census: Census) -> Iterator[Facts]:
    own, size, val = census.own_size, census.image_size, evaluation.regimes[evaluation.bundled].val
    if not own or not val or val.balanced_accuracy >= POOR:
        return
    side = min(own.side, 2 * size.side, MAX_IMAGE_SIZE)
    larger = own.within(max(side, size.side))
    if max(own.height / size.height, own.width / size.width) >= MUCH and larger != size:
        yield ImagesShrunk(
            own=own,
            size=size,
            balanced_accuracy=val.balanced_accuracy,
            advice={"data.image_size": larger.plain()},
        )
