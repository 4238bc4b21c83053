"""Atomic writes: a file or folder is either whole or absent."""

import gc
import hashlib
import json
import mmap
import os
import shutil
import tempfile
import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from calitune.core.errors import CalituneError, reason

DECIMALS = 6
PARTIAL = ".partial-"


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which becomes `target` if the block succeeds.

    The scratch name is fixed, so what a killed process left behind goes at the next attempt.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = _beside(target)
    _remove(scratch)
    try:
        yield scratch
        for file in filter(Path.is_file, [scratch, *scratch.glob("*")]):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if scratch.is_dir():
            replaced = _beside(target, "old-")
            _remove(replaced)
            move_together([(target, replaced), (scratch, target)])
            _remove(replaced)
        else:
            scratch.replace(target)
    finally:
        _remove(scratch)


def _beside(target: Path, kind: str = "") -> Path:
    name = os.fsencode(target.name)
    is_long = len(name) > 200  # a name holds 255 bytes
    return target.with_name(PARTIAL + kind + (str(zlib.crc32(name)) if is_long else target.name))


def ours_to_replace(path: Path, mark: str, what: str) -> Path:
    """Resolve a user's output path. Refuse to overwrite a file that lacks the text `mark`."""
    target = Path(os.path.realpath(path))
    is_free = not target.exists() or (target.is_file() and target.stat().st_size == 0)
    if not is_free and target.is_file():
        with target.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as old:
            is_free = old.find(mark.encode()) >= 0
    if not is_free:
        raise CalituneError(f"{path} is no {what} that calitune wrote, so it is not overwritten.")
    if not (folder := next(filter(Path.exists, target.parents))).is_dir():
        raise CalituneError(f"{folder} is a file, where a folder is needed.")
    return target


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

    check()
    with scratch_folder(_beside(target / "new" if target.is_dir() else target)) as scratch:
        yield scratch
        check()  # files may have arrived meanwhile
        each = [(entry, target / entry.name) for entry in scratch.iterdir()]
        move_together(each if target.is_dir() else [(scratch, target)])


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
def scratch_folder(path: Path | None = None) -> Iterator[Path]:
    """Yield a folder that is removed afterwards: `path`, emptied first, or a temporary one.

    Windows cannot delete a file that is mapped into memory. So arrays that are mapped from this
    folder must be held only by functions that the block calls, and not by the block itself.
    """
    folder = path or Path(tempfile.mkdtemp(prefix="calitune-"))
    if path:
        _remove(path)
        path.mkdir(parents=True)
    try:
        yield folder
    except BaseException as error:
        cause: BaseException | None = error
        while cause:  # a traceback keeps those functions' variables alive
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        gc.collect()
        shutil.rmtree(folder, ignore_errors=True)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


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
