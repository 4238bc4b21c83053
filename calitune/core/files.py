"""Atomic writes: a file or folder is either whole or absent."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from calitune.core.errors import CalituneError, reason

DECIMALS = 6


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which becomes `target` if the block succeeds.

    The scratch name is fixed, so what a killed process left behind goes at the next attempt.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{target.name}")
    _remove(scratch)
    try:
        yield scratch
        for file in filter(Path.is_file, [scratch, *scratch.glob("*")]):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if scratch.is_dir():
            _remove(target)
        scratch.replace(target)
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir():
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
    """Name `path` as damaged if the block cannot make sense of its arrays."""
    try:
        yield
    except (ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise CalituneError(f"{path} is damaged: {reason(error)}.") from None
