"""What calitune writes into a project, derived from its own dvc.yaml and params.yaml."""

import re
from collections.abc import Collection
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


def clone_guide(name: str, remotes: Collection[str]) -> str:
    """A project's README.md, which tells a colleague how to run a clone."""
    pointing = "".join(f"dvc remote modify --local {each} url FOLDER\n" for each in remotes)
    images = (
        "\nThe images are not in git. Replace FOLDER by the absolute path of your own copy. "
        "Without that line,\nDVC looks where the project's author has them, and stops with `[Errno "
        "2]`.\n"
    )
    return f"""\
# {name}

This project trains and calibrates an image classifier with calitune. To run a clone, install the
version of calitune that `{paths.VERSION_PIN}` names, from the same repository as its author did.

```sh
pip install "calitune[web,onnx] @ git+URL"
{pointing}dvc pull     # if the project has a remote for its results
dvc repro
```
{images * bool(remotes)}
If a merge conflicts in `dvc.lock` or `metrics/`, run `dvc repro && git add . && git commit`.
"""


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
