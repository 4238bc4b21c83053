"""The lines that a project needs in git's and DVC's own files, beside any that the user has there.

DVC tells git to ignore an output only once a whole `dvc repro` has succeeded, and never one that
an earlier, failed run built. So the rules are written before anything runs.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from configobj import ConfigObj, ConfigObjError

from calitune.core import git
from calitune.core.errors import CalituneError
from calitune.dataset.pixels.formats import SUFFIXES

GITIGNORE = ".gitignore"
OUTPUT_FOLDERS = ("data/prepared", "data/features", "data/logits", "data/audit", "models")


def _all_but_pointers(folder: str) -> list[str]:
    """Ignore a folder's files, but not what `dvc add` writes there to stand for them."""
    kept = ("", "**/", "**/*.dvc", "**/.gitignore")
    return [f"/{folder}/**/*", *(f"!/{folder}/{pattern}" for pattern in kept)]


PRIVATE_HEADING = (
    "# calitune: these hold images or weights, which belong in DVC's cache and never in git."
)
PRIVATE = (
    *_all_but_pointers("weights"),
    "!/weights/README.md",
    *_all_but_pointers("data/unlabelled"),
    "!/data/unlabelled/README.md",
    *(f"/{folder}/" for folder in OUTPUT_FOLDERS),
    "/data/predictions.csv",
    "/metrics/report.html",
    "/.checkpoints/",
    "/.decoded/",
    "/.features/",
    "/.labelling/",
    "/next.csv",
    "/tasks.json",
    "/export.json",
    "/project-*-at-*.json",  # as Label Studio names an export
    ".partial-*",
    "*.onnx",
    "/dvc_plots/",
)
# Wherever they are copied to. `git add --force` takes one that is wanted.
_PRIVATE_SUFFIXES = (*SUFFIXES, ".npz", ".npy", ".parquet", ".safetensors", ".pt", ".pth", ".ckpt")
BY_SUFFIX = tuple(
    "*" + re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", suffix)
    for suffix in _PRIVATE_SUFFIXES
)
BYTES_HEADING = "# calitune: DVC hashes these as bytes, so git must not rewrite their line ends."
BYTES = tuple(
    f"{pattern} -text"
    for pattern in ("*.csv", "*.tsv", "calitune-*.txt", "data/**", "metrics/**", "weights/**")
)
MERGES_HEADING = "# calitune: a merge keeps both sides' answers. `dvc repro` then remakes the rest."
MERGES = (
    "corrections.csv merge=union",
    *(f"{name} merge=binary" for name in ("dvc.lock", "metrics/**", "data/unlabelled/README.md")),
    # Its merge matches neither side's dvc.lock, so `evaluate` runs, and names any missing images.
    "metrics/images.csv merge=union",
)
CLUTTER_HEADING = "# calitune: what other programs leave in a folder must not rerun a stage."
CLUTTER = (
    "__pycache__/",
    ".ipynb_checkpoints/",
    ".DS_Store",
    "._*",
    "__MACOSX/",
    "[Tt]humbs.db",
    "[Dd]esktop.ini",
    "$RECYCLE.BIN/",
    "@eaDir/",
    ".directory",
    "~$*",
    ".~lock.*",
)


def with_git_rules(text: str) -> str:
    return _append(text, PRIVATE_HEADING, _missing([*PRIVATE, *BY_SUFFIX], text))


def with_visible_pointer(text: str, top_folder: str) -> str:
    """For a repository that ignores all of data/, where `dvc add` is about to write a pointer."""
    # Our rules follow again, because later lines win.
    return _append(text, PRIVATE_HEADING, [*_all_but_pointers(top_folder), *PRIVATE])


def with_dvc_rules(text: str) -> str:
    return _append(text, CLUTTER_HEADING, _missing(CLUTTER, text))


def with_attributes(text: str) -> str:
    text = _append(text, BYTES_HEADING, _missing(BYTES, text))
    return _append(text, MERGES_HEADING, _missing(MERGES, text))


def _dvc_config(text: str) -> ConfigObj:
    try:
        return ConfigObj(text.splitlines(), indent_type="    ")
    except ConfigObjError as error:
        raise CalituneError(f".dvc/config cannot be read: {error}") from None


def url_of_remote(text: str, name: str) -> str | None:
    return _dvc_config(text).get(f'remote "{name}"', {}).get("url")


def with_remotes(text: str, folders: Mapping[str, str]) -> str:
    """DVC's configuration with a name for each folder. A clone's config.local can overrule it."""
    config = _dvc_config(text)
    config.update({f'remote "{name}"': {"url": url} for name, url in folders.items()})
    return "\n".join(config.write()) + "\n" if folders else text


def without_analytics(text: str) -> str:
    """DVC's configuration with its two calls home turned off, unless the user has set them."""
    config = _dvc_config(text)
    core = config.setdefault("core", {})
    missing = [key for key in ("analytics", "check_update") if key not in map(str.lower, core)]
    core.update(dict.fromkeys(missing, "false"))
    return "\n".join(config.write()) + "\n" if missing else text


# Each file, what completes its text, and how `upgrade` describes that.
FILES: dict[str, tuple[Callable[[str], str], str]] = {
    GITIGNORE: (with_git_rules, "keeps out images and weights"),
    ".gitattributes": (with_attributes, "keeps line ends that DVC hashes, and merges answers"),
    ".dvcignore": (with_dvc_rules, "ignores .DS_Store, Thumbs.db and the like"),
    ".dvc/config": (without_analytics, "turns off DVC's analytics and update check, unless set"),
}


def _missing(rules: Sequence[str], text: str) -> list[str]:
    return [rule for rule in rules if rule not in text.splitlines()]


def _append(text: str, heading: str, rules: Sequence[str]) -> str:
    if not rules:
        return text
    own_lines = text.rstrip("\n") + "\n\n" if text else ""
    return own_lines + "\n".join([heading, *rules]) + "\n"


def leaks(folder: Path) -> list[str]:
    """The files that git tracks although the rules say that they hold images or weights."""
    # Patterns on the command line count from the repository's root, not from the project's.
    prefix = git.run(folder, "git", "rev-parse", "--show-prefix").strip("\n")
    literal = re.sub(r"[][*?\\]", r"\\\g<0>", prefix)
    anchored = [rule.replace("/", f"/{literal}", 1) for rule in PRIVATE]
    names = git.files(folder, "--cached", "--ignored", *(f"--exclude={r}" for r in anchored))
    return [name for name in names if Path(name).name != GITIGNORE]
