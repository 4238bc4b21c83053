"""The .gitignore rules that keep images and weights out of git.

DVC ignores an output only once a whole `dvc repro` has succeeded, and never one that an earlier,
failed run built. So the rules are written before anything runs.
"""

from pathlib import Path

from calitune.project import git

NAME = ".gitignore"
HEADING = "# calitune: these hold images or weights, which belong in DVC's cache and never in git."
OUTPUTS = (
    "/data/prepared/",
    "/data/features/",
    "/data/logits/",
    "/data/audit/",
    "/models/",
    "/metrics/report.html",
    "/.checkpoints/",
    ".partial-*",
    "*.onnx",
)


def _all_but_pointers(folder: str) -> list[str]:
    """Ignore a folder's files, but not what `dvc add` writes there to stand for them."""
    kept = ("", "**/", "**/*.dvc", "**/.gitignore")
    return [f"/{folder}/**/*", *(f"!/{folder}/{pattern}" for pattern in kept)]


RULES = (*_all_but_pointers("weights"), "!/weights/README.md", *OUTPUTS)


def with_rules(folder: Path, added_to_dvc: str | None = None) -> str:
    """The project's .gitignore as it should be: the user's lines, then the rules that it lacks.

    `added_to_dvc` is a path about to go under `dvc add`, whose pointer git must be able to see.
    """
    path = folder / NAME
    text = path.read_text(encoding="utf-8", errors="surrogateescape") if path.exists() else ""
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
    rules = [f"--exclude={rule}" for rule in RULES]
    # Patterns on the command line count from the repository's root, not from the project's.
    prefix = git.run(folder, "git", "rev-parse", "--show-prefix").strip("\n")
    rules = [rule.replace("=/", f"=/{prefix}").replace("=!/", f"=!/{prefix}") for rule in rules]
    names = git.tracked(folder, "--cached", "--ignored", *rules)
    return [name for name in names if Path(name).name != NAME]
