"""What calitune writes into a project, derived from its own dvc.yaml and params.yaml."""

import re
from typing import Any

from calitune.core import paths
from calitune.dataset.sources.unlabelled import readme
from calitune.project import round_trip

PARAMS, PIPELINE = paths.PARAMS.as_posix(), paths.PIPELINE.as_posix()
CORRECTIONS, LOCK = paths.CORRECTIONS.as_posix(), paths.LOCK.as_posix()
# These are only a start, so the user's own version of one wins.
STARTERS = (CORRECTIONS, "weights/README.md")
REVIEW = (".github/review.py", ".github/workflows/review.yml")
HEADING = """\
# Each stage lists its data, and last the pin that stands for the code of calitune that it runs.
# No stage that trains, fits or chooses depends on a held-out file.
# `calitune upgrade` keeps the stages, dependencies and comments that you add.
"""


def extras() -> dict[str, str]:
    files = {name: _read(name) for name in (*STARTERS, *REVIEW)}
    # In a checkout, the rows below the header correct that checkout's own images.
    header = files[CORRECTIONS].splitlines()[0] + "\n"
    return files | {CORRECTIONS: header, paths.UNLABELLED_README.as_posix(): readme()}


def parameters() -> Any:
    return round_trip.load(_read(PARAMS), PARAMS)


def pipeline() -> str:
    """Our dvc.yaml without the example. Its stages run from the package, and depend on a pin."""
    ours = _read(PIPELINE)
    text = "stages:\n" + ours[ours.index("  prepare:") :]
    text = text.replace("python -m stages.", "python -m calitune.stage ")
    text = re.sub(r"stages/\w+\.py,\s+calitune\]", f"{paths.VERSION_PIN}]", text)
    return HEADING + re.sub(r"stages/\w+\.py,[^]]*\]", f"{paths.TRAINING_PIN}]", text)


def _read(name: str) -> str:
    return (paths.TEMPLATE / name).read_text(encoding="utf-8")
