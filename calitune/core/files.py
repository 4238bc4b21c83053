"""Atomic writes: a file or folder is either whole or absent."""

import gc
import hashlib
import json
import os
import shutil
import tempfile
import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from filelock import FileLock

from calitune.core.errors import CalituneError, reason

DECIMALS = 6
PARTIAL = ".partial-"


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which becomes `target` if the block succeeds.

    A file keeps the permissions of the one that it replaces. If the block writes nothing, `target`
    stays as it is.
    """
    with _own_folder(next(filter(Path.exists, target.absolute().parents))) as folder:
        scratch = folder / "new" / target.name
        scratch.parent.mkdir()
        yield scratch
        for file in filter(Path.is_file, [scratch, *scratch.glob("*")]):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if scratch.is_dir():
            move_together([(target, folder / "old"), (scratch, target)])
        elif scratch.exists():
            if target.is_file():
                shutil.copymode(target, scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch.replace(target)


@contextmanager
def _own_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder in `parent` that no other run uses, and remove it afterwards.

    Its owner holds a lock in it. So a later run can tell what a killed one left, and removes that.
    """
    for mark in parent.glob(f"{PARTIAL}*/.gitignore"):
        with suppress(OSError):  # which includes the timeout, where its owner is alive
            with FileLock(mark.with_name("lock"), timeout=0):
                mark.unlink()
            shutil.rmtree(mark.parent)
    folder = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=parent))
    try:
        with FileLock(folder / "lock"):
            ignore_itself(folder)  # only now, or another run could take it for an abandoned one
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def ignore_itself(folder: Path) -> None:
    """Keep all that is in `folder` out of git, wherever the folder is moved."""
    (folder / ".gitignore").write_text("*\n")


def move_together(moves: Sequence[tuple[Path, Path]]) -> None:
    """Rename each source that exists, in order. An error or a Ctrl-C undoes all of them."""
    begun = []
    try:
        for source, target in moves:
            if os.path.lexists(source):
                target.parent.mkdir(parents=True, exist_ok=True)
                begun.append((source, target))
                source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder of this run's own, in `parent` or the system's temporary folder.

    Windows cannot delete a file that is mapped into memory. So arrays that are mapped from this
    folder must be held only by functions that the block calls, and not by the block itself.
    """
    parent = parent or Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    with _own_folder(parent) as folder:
        (folder / "files").mkdir()
        try:
            yield folder / "files"
        except BaseException as error:
            cause: BaseException | None = error
            while cause:  # a traceback keeps those functions' variables alive
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise
        finally:
            gc.collect()


def copy(source: Path, target: Path) -> None:
    """Copy a file or a folder, without the read-only mode that DVC's cache may have given it."""
    with atomic(target) as scratch:
        if source.is_dir():
            shutil.copytree(source, scratch, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source, scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def to_json(value: Any, *, exact: bool = False) -> str:
    """JSON with floats at six decimals, or `exact` for numbers that are computed with again."""
    shown = value if exact else _rounded(value)
    return json.dumps(shown, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: Any, *, exact: bool = False) -> None:
    write_text(path, to_json(value, exact=exact))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CalituneError(f"{path} is damaged: it is not valid JSON ({error}).") from None


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, DECIMALS)
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return value


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the block's errors in parsing arrays into a message that `path` is damaged."""
    try:
        yield
    except (ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise CalituneError(f"{path} is damaged: {reason(error)}.") from None
