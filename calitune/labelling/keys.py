"""The key that gives each class on the labelling page."""

import re
from collections.abc import Iterable, Mapping, Sequence

KEYS = "1234567890abcdefghijklmnopqrstuvwxyz"


def assign_keys(
    classes: Sequence[str], earlier: Mapping[str, str], renames: Iterable[tuple[str, str]] = ()
) -> dict[str, str]:
    """`earlier`, from names to keys, with a key for each new class while any is free.

    A class keeps its key, also under a new name. One that is gone keeps it until another needs it.
    """
    keys = dict(earlier)
    for old, new in renames:
        if old in keys and old not in classes and new not in keys:
            keys[new] = keys.pop(old)
    # A name such as 1 comes first, or 10 would take its key.
    for name in sorted(classes, key=lambda name: len(name) > 1):
        free = set(KEYS).difference(map(keys.get, classes))
        if name not in keys and free:
            initials = re.findall(r"[A-Z]|\b\w", name.replace("_", " "))
            key = next(key for key in "".join([*initials, name, KEYS]).lower() if key in free)
            keys = {other: held for other, held in keys.items() if held != key} | {name: key}
    return keys
