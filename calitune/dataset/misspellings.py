"""Remarks on a newly typed class that is probably a slip for another."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher, get_close_matches

from calitune.dataset.corrections import CANNOT_TELL, LEAVE_OUT

MIN_SIMILARITY = 0.75  # difflib's ratio between a class's name and its misspelling
LONG_NAME = 14  # characters


def misspellings(counts: Mapping[str, int], doubted: Iterable[str]) -> Iterator[str]:
    """Name each `doubted` class that is spelt nearly as a larger one. `counts` are of images."""
    for name in sorted(doubted):
        for words in get_close_matches(
            name.casefold(), [CANNOT_TELL, LEAVE_OUT], 1, MIN_SIMILARITY
        ):
            yield f"{name!r} was taken for a class. If {words!r} was meant, spell it so."
        larger = {
            other.casefold(): other
            for other, count in counts.items()
            if (count, name) > (counts[name], other) and _is_slip(name.casefold(), other.casefold())
        }
        for match in get_close_matches(name.casefold(), larger, 1, MIN_SIMILARITY):
            other = larger[match]
            yield (
                f"The class {name!r} ({counts[name]:,} labelled) is spelt nearly as {other!r} "
                f"({counts[other]:,}). If they are one class, correct the misspelt labels, or "
                "merge them under All answers in `calitune label`."
            )


def _is_slip(name: str, other: str) -> bool:
    """Whether they differ by one letter, or two in a long name, and not as if on purpose.

    That is by a prefix, as normal and abnormal do, or by a number or a letter that stands alone.
    """
    short, long = sorted((name, other), key=len)
    if short != long and long.endswith(short):
        return False
    if len({tuple(re.findall(r"\d+|(?<![^ _-])\w$", each)) for each in (name, other)}) > 1:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, short, long).get_matching_blocks())
    return len(long) - shared <= 1 + (len(long) >= LONG_NAME)
