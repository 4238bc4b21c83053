"""Corrections that were written for an earlier release."""

import os
from collections.abc import Mapping
from pathlib import Path


def short_paths(files: Mapping[str, Path], source: Path) -> dict[Path, str]:
    """Today's id of each of a DataFrame's `files`, by the path that was its id in 0.2.0.

    That path began below the files' common folder, unless all of them lay in `source`.
    """
    if all(path.is_relative_to(source) for path in files.values()):
        return {}
    common = Path(os.path.commonpath([path.parent for path in files.values()]))
    return {path.relative_to(common): id for id, path in files.items()}
