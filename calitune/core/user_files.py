"""The files and folders that a user names as a command's output.

Every command writes them here. Only what calitune wrote, and nobody has changed, is replaced, and
git is told to ignore the result, since it may hold pictures, weights or the names of files.
"""

import os
import re
import stat
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calitune.core.errors import CalituneError
from calitune.core.files import (
    PARTIAL,
    atomic,
    ignore_itself,
    move_together,
    scratch_folder,
    sha256,
)


@contextmanager
def output_file(path: Path, digest: Callable[[Path], str] = sha256) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` if the block succeeds and has written it.

    A hidden file beside it lists the digest of each version that calitune wrote. `digest` may leave
    out what is safe elsewhere, and gives "" where that is all.
    """
    target = Path(os.path.realpath(path))
    record = target.with_name(f".{target.name[-60:]}.calitune")

    def check() -> None:
        if not target.exists():
            return
        if not target.is_file():
            raise CalituneError(f"{path} is no file, so it is not overwritten. Name another.")
        if not target.stat().st_mode & stat.S_IWUSR:
            raise CalituneError(
                f"{path} is read-only, so it is not overwritten. Name another file."
            )
        written = record.read_text("ascii", "replace").split() if record.is_file() else []
        if target.stat().st_size and digest(target) not in ("", *written):
            why = (
                "was changed after calitune wrote it"
                if written
                else "is not known to be calitune's"
            )
            raise CalituneError(
                f"{path} {why}, so it is not overwritten. Name another file, or delete this one."
            )

    _require_folders(target)
    check()
    with atomic(target) as scratch:
        yield scratch
        if scratch.exists():
            check()  # it may have been edited meanwhile
            target.parent.mkdir(parents=True, exist_ok=True)
            hide_from_git(target, record)
            with record.open("a", encoding="ascii") as lines:
                lines.write(f"{digest(scratch)}\n")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files appear in the new or empty `path` if the block succeeds.

    An empty folder is filled, not replaced: it may be a mount, or the working directory.
    """
    target = Path(os.path.realpath(path))

    def check() -> None:
        is_empty = target.is_dir() and set(target.iterdir()) <= set(target.glob(f"{PARTIAL}*"))
        if target.exists() and not is_empty:
            raise CalituneError(
                f"{path} is no empty folder, and calitune overwrites nothing there. Name a new one."
            )

    _require_folders(target)
    check()
    with scratch_folder(next(filter(Path.is_dir, (target, *target.parents)))) as scratch:
        folder = scratch / "new"
        folder.mkdir()
        yield folder
        check()  # files may have arrived meanwhile
        ignore_itself(folder)
        each = [(entry, target / entry.name) for entry in sorted(folder.iterdir())]
        move_together(each if target.is_dir() else [(folder, target)])


def hide_from_git(*targets: Path) -> None:
    """List these files of one folder in their repository's info/exclude, if they are in one."""
    with suppress(OSError, subprocess.CalledProcessError):  # no git, or no repository of the user's
        command = ["git", "rev-parse", "--git-path", "info/exclude", "--show-prefix"]
        said = subprocess.run(command, cwd=targets[0].parent, capture_output=True, check=True)
        name, prefix = said.stdout.split(b"\n")[:2]
        exclude = targets[0].parent / os.fsdecode(name)
        exclude.parent.mkdir(exist_ok=True)
        with exclude.open("ab+") as rules:
            rules.seek(0)
            present = rules.read().splitlines()
            for target in targets:
                rule = re.sub(rb"[][*?\\ ]", rb"\\\g<0>", b"/" + prefix + os.fsencode(target.name))
                if rule not in present:
                    rules.write(b"\n" + rule + b"\n")


def _require_folders(target: Path) -> None:
    if not (folder := next(filter(Path.exists, target.parents))).is_dir():
        raise CalituneError(f"{folder} is a file, where a folder is needed.")
