"""The .gitignore rules that keep images and weights out of git.

DVC ignores an output only once a whole `dvc repro` has succeeded, and never one that an earlier,
failed run built. So the rules are written before anything runs.
"""

import re
from pathlib import Path

from calitune.core.errors import CalituneError
from calitune.project import git

NAME = ".gitignore"
HEADING = "# calitune: these hold images or weights, which belong in DVC's cache and never in git."
OUTPUT_FOLDERS = ("data/prepared", "data/features", "data/logits", "data/audit", "models")


def _all_but_pointers(folder: str) -> list[str]:
    """Ignore a folder's files, but not what `dvc add` writes there to stand for them."""
    kept = ("", "**/", "**/*.dvc", "**/.gitignore")
    return [f"/{folder}/**/*", *(f"!/{folder}/{pattern}" for pattern in kept)]


RULES = (
    *_all_but_pointers("weights"),
    "!/weights/README.md",
    *(f"/{folder}/" for folder in OUTPUT_FOLDERS),
    "/metrics/report.html",
    "/.checkpoints/",
    "/.decoded/",
    ".partial-*",
    "*.onnx",
)


def with_rules(folder: Path, added_to_dvc: str | None = None) -> str:
    """The project's .gitignore as it should be: the user's lines, then the rules that it lacks.

    `added_to_dvc` is a path about to go under `dvc add`, whose pointer git must be able to see.
    """
    path = folder / NAME
    try:
        text = path.read_text(encoding="utf-8") if path.exists() else ""
    except UnicodeDecodeError:
        raise CalituneError(f"{path} is not UTF-8. Save it so, and try again.") from None
    missing = [rule for rule in RULES if rule not in text.splitlines()]
    if added_to_dvc and "/" in added_to_dvc and git.is_ignored(folder, f"{added_to_dvc}.dvc"):
        # Many repositories ignore all of data/. These lines come first, as later ones win.
        missing = [*_all_but_pointers(added_to_dvc.partition("/")[0]), *RULES]
    if not missing:
        return text
    own_lines = text.rstrip("\n") + "\n\n" if text else ""
    return own_lines + "\n".join([HEADING, *missing]) + "\n"


def leaks(folder: Path) -> list[str]:
    """The files that git tracks although the rules say that they hold images or weights."""
    # Patterns on the command line count from the repository's root, not from the project's.
    prefix = git.run(folder, "git", "rev-parse", "--show-prefix").strip("\n")
    literal = re.sub(r"[][*?\\]", r"\\\g<0>", prefix)
    anchored = [rule.replace("/", f"/{literal}", 1) for rule in RULES]
    names = git.tracked(folder, "--cached", "--ignored", *(f"--exclude={r}" for r in anchored))
    return [name for name in names if Path(name).name != NAME]
