"""The few things that `init` and `upgrade` ask of git and DVC."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from calitune.core.errors import CalituneError

DVC = (sys.executable, "-m", "dvc")


def run(folder: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True)
    if done.returncode:
        complaint = os.fsdecode(done.stderr or done.stdout).strip()
        raise CalituneError(f"`{' '.join(command)}` failed:\n{complaint}")
    return os.fsdecode(done.stdout)


def succeeds(folder: Path, *command: str) -> bool:
    return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0


def in_repository(folder: Path) -> bool:
    return any((parent / ".git").exists() for parent in (folder, *folder.parents))


def is_ignored(folder: Path, name: str) -> bool:
    return succeeds(folder, "git", "check-ignore", "--", name)


def tracked(folder: Path, *options: str) -> list[str]:
    """The files below `folder` that git tracks, narrowed by options of `git ls-files`."""
    return run(folder, "git", "ls-files", "-z", *options).split("\0")[:-1]


def uncommitted(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of these files that exist with content that no commit holds."""
    status = ("git", "status", "--porcelain", "--ignored", "--")
    return [name for name in names if (folder / name).exists() and run(folder, *status, name)]


def has_identity(folder: Path) -> bool:
    return succeeds(folder, "git", "var", "GIT_AUTHOR_IDENT")


def stage(folder: Path, names: list[str]) -> None:
    # Forced, since a rule of the user's such as `*.txt` must not keep the pin out.
    run(folder, "git", "add", "--force", "--", *names)


def commit(folder: Path, names: list[str], message: str) -> None:
    """Only these files: what the user has staged stays staged."""
    stand_in = ["-c", "user.name=calitune", "-c", "user.email=calitune@localhost"]
    identity = [] if has_identity(folder) else stand_in
    stage(folder, names)
    run(folder, "git", *identity, "commit", "-m", message, "--", *names)
