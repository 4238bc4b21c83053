"""A picture's height and width."""

import math
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, JsonValue, PlainSerializer, PositiveInt

STEP = 16  # pixels; networks halve a picture several times, so sides are multiples of this
SHORTEST, LONGEST = 32, 4096  # of a side that calitune chooses


class Shape(NamedTuple):
    height: PositiveInt
    width: PositiveInt

    @classmethod
    def of(cls, size: "int | list[int] | tuple[int, ...]") -> "Shape":
        """From a square's side, or from a height and a width."""
        return cls(size, size) if isinstance(size, int) else cls(*size[:2])

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def side(self) -> float:
        """That of a square with the same area."""
        return math.sqrt(self.area)

    @property
    def is_square(self) -> bool:
        return self.height == self.width

    def plain(self) -> JsonValue:
        """As parameters and files have it: a square's side, or [height, width]."""
        return self.height if self.is_square else [self.height, self.width]

    def scaled(self, factor: float) -> "Shape":
        return Shape(*(max(1, round(side * factor)) for side in self))

    def within(self, side: float) -> "Shape":
        """The largest of about these proportions, in whole steps, with at most the area side²."""
        ratio = max(self) / min(self)

        def with_short_side(short: int) -> Shape:
            long = min(STEP * round(short * ratio / STEP), LONGEST)
            return Shape(short, long) if self.height <= self.width else Shape(long, short)

        shapes = map(with_short_side, range(SHORTEST, LONGEST, STEP))
        thinnest = with_short_side(SHORTEST)
        # A strip that is too thin for its proportions is squashed along its length.
        longest = max(SHORTEST, STEP * int(side**2 / SHORTEST / STEP))
        squashed = Shape(*(min(each, longest) for each in thinnest))
        return max((shape for shape in shapes if shape.side <= side + 0.5), default=squashed)

    def __str__(self) -> str:
        return f"{self.height} px" if self.is_square else f"{self.height} × {self.width} px"


def _as_pair(size: object) -> object:
    return (size, size) if isinstance(size, int) else size


# For a record's field, which is saved as `plain` gives it.
Size = Annotated[Shape, BeforeValidator(_as_pair), PlainSerializer(Shape.plain)]
