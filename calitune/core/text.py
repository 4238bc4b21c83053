"""Small pieces of messages."""

from collections.abc import Iterable


def some(names: Iterable[str], most: int = 10, separator: str = ", ") -> str:
    """The first few names and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest
