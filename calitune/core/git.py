"""The few things that calitune asks of git."""

import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from calitune.core.errors import CalituneError


def run(folder: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True)
    if done.returncode:
        complaint = os.fsdecode(done.stderr or done.stdout).strip()
        raise CalituneError(f"`{' '.join(command)}` failed:\n{complaint}")
    return os.fsdecode(done.stdout)


def ask(folder: Path, *arguments: str) -> str:
    """What git prints, or "" if it fails or is not installed."""
    with suppress(OSError, CalituneError):
        return run(folder, "git", *arguments)
    return ""


def succeeds(folder: Path, *command: str) -> bool:
    return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0


def in_repository(folder: Path) -> bool:
    return any((parent / ".git").exists() for parent in (folder, *folder.parents))


def needs_init(folder: Path) -> bool:
    """Also where `folder` is a repository without a commit, since `git init` may be unfinished."""
    if (folder / ".git").exists():
        return not succeeds(folder, "git", "--git-dir=.git", "rev-parse", "--verify", "HEAD")
    return not in_repository(folder)


def is_ignored(folder: Path, name: str) -> bool:
    return succeeds(folder, "git", "check-ignore", "--", name)


def files(folder: Path, *options: str) -> list[str]:
    """The files below `folder` that git tracks, or that options of `git ls-files` ask for."""
    return run(folder, "git", "ls-files", "-z", *options).split("\0")[:-1]


def uncommitted(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of these files that exist with content that no commit holds."""
    status = ("git", "status", "--porcelain", "--ignored", "--")
    return [name for name in names if (folder / name).exists() and run(folder, *status, name)]


def unstaged(folder: Path, names: list[str]) -> list[str]:
    """Those of these files that are new, changed or gone since they were last staged."""
    return files(folder, "--others", "--modified", "--", *names)


def working(folder: Path, name: str) -> str:
    """A file's text as it is now, or "" if there is no such file."""
    try:
        return (folder / name).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise CalituneError(f"{folder / name} is not UTF-8. Save it so, and try again.") from None


def committed(folder: Path, name: str, revision: str = "HEAD") -> str:
    """A file's text in a commit, or "" if that lacks it."""
    command = ("git", "cat-file", "blob", f"{revision}:./{name}")
    content = subprocess.run(command, cwd=folder, capture_output=True).stdout
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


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
