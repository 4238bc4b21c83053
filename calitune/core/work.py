"""From an amount of work to an image size and a length of training.

Work is counted in pixels that pass forwards through the network, so it is the same on any machine.
Size buys more accuracy than epochs do, so work goes to the size first.
"""

import math
from dataclasses import dataclass

from calitune.core.shape import SHORTEST, Shape

USUAL_WORK = 850e6  # `init` and `fit` spend at most this: about ten minutes on two cores
TIMES_ON = {"cpu": 1, "mps": 4, "cuda": 20}  # as much, by device
MANY_IMAGES = 5000  # for training: from here on larger batches, fewer epochs and shifts pay
LARGE_SIDE = 128  # pixels; from here on images are like those of pretraining, and need less change
SMALLEST_SIDE = 64
LONGEST_RUN = 3  # times the usual epochs
GUESSES_PER_EPOCH = 256  # so that the time does not grow with the number of unlabelled images


@dataclass(frozen=True)
class Limits:
    """The sizes, as a square's side, past which more pixels are not worth their time."""

    side: int
    enlarged_side: int  # for images that come smaller
    enlargement: int  # how many times their own side


THRIFTY, GENEROUS = Limits(224, 96, 3), Limits(448, 224, 7)


@dataclass(frozen=True)
class Workload:
    """What a run has to do."""

    images: int  # that train or validate
    others: int  # that are held out, and only predicted by each model
    folds: int  # 0 without cross-validation
    own: Shape  # of a typical image; square where their proportions differ
    length: float = 0.5  # of the backbone's training, relative to a ResNet's
    step: float = 3.0  # what training on an image costs, in forward passes
    unlabelled: int = 0  # images for self-training, which is taken to be kept

    def training(self, epochs: int) -> float:
        """The passes that fine-tuning takes. K folds and the final run train on a row K times."""
        guessed = min(GUESSES_PER_EPOCH, self.unlabelled) * (self.folds + 1)
        return self.step * epochs * (self.images * (self.folds or 0.85) + guessed)

    def passes(self, epochs: int) -> float:
        """The images that pass through the network in a whole run."""
        of_probe = self.images + self.others
        validating = epochs * self.images * (1 if self.folds else 0.15)
        of_finetune = of_probe + validating + self.training(epochs) + 400
        return self.unlabelled + of_probe + of_finetune * bool(epochs)


def usual_epochs(
    images: int, batch_size: int, side: float, cross_validated: bool, length: float, fewest: int = 4
) -> int:
    """Enough for about 200 steps of a ResNet. `length` scales that for other networks."""
    most = (14 if side < LARGE_SIDE else 10) if cross_validated else 20  # the folds take time too
    fewest = fewest if images < MANY_IMAGES else 6
    return max(1, int(length * min(most, max(fewest, round(200 * batch_size / images)))))


def size_and_epochs(
    load: Workload,
    work: float,
    limits: Limits,
    size: Shape | None = None,
    epochs: int | None = None,
) -> tuple[Shape, int]:
    """The largest size at which the usual epochs take at most `work`, and the epochs that fit.

    A `size` or `epochs` that is given stays, or for epochs is the most.
    """
    own = load.own.side
    usual = usual_epochs(load.images, 32, LARGE_SIDE, bool(load.folds), load.length)
    usual, most = (usual, LONGEST_RUN * usual) if epochs is None else (epochs, epochs)
    worthwhile = max(own, min(limits.enlarged_side, limits.enlargement * own))
    affordable = math.sqrt(max(work, 0) / load.passes(usual))
    side = min(limits.side, max(SMALLEST_SIDE, min(worthwhile, affordable)))
    size = size or (
        load.own if side == own and min(load.own) >= SHORTEST else load.own.within(side)
    )
    return size, max((n for n in range(most + 1) if load.passes(n) * size.area <= work), default=0)
