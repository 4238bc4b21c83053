"""What one copy of a project remembers about its labelling, outside git. No answer needs it."""

import hashlib
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from calitune.core import git, paths
from calitune.core.files import read_json, write_json

OPEN = paths.LABELLING / "open"  # a file for each batch that someone is working on
TAB_SECONDS = 600  # a tab that is silent for longer gives up its batch

Holder = Path | str  # the file that has a batch, or the name of a tab


def recall(name: str, default: Any) -> Any:
    path = paths.LABELLING / f"{name}.json"
    return read_json(path) if path.exists() else default


def remember(name: str, value: Any) -> None:
    if value != recall(name, None):
        write_json(paths.LABELLING / f"{name}.json", value, exact=True)


def clone_seed() -> int:
    """0 where the project began, so that its batches repeat; in a git clone, a random number."""
    if (seed := recall("clone", None)) is None:
        moves = git.ask(Path(), "reflog", "--format=%gs").splitlines()
        seed = secrets.randbits(32) if any(move.startswith("clone: ") for move in moves) else 0
        remember("clone", seed)
    return int(seed)


def hold(holder: Holder, ids: Iterable[str]) -> None:
    """Keep these images for `holder`, in place of its last batch."""
    file = str(holder.resolve()) if isinstance(holder, Path) else None
    write_json(_record_of(holder), {"file": file, "ids": list(ids)})


def renew(tab: str) -> None:
    if _record_of(tab).exists():
        _record_of(tab).touch()


def release(holder: Holder) -> None:
    _record_of(holder).unlink(missing_ok=True)


def held_by_others(holder: Holder | None) -> set[str]:
    """The ids in the batches of other tabs that are open, and of other files that still exist."""
    ids: set[str] = set()
    for path in set(OPEN.glob("*.json")) - {holder and _record_of(holder)}:
        with suppress(FileNotFoundError):  # released meanwhile
            record, age = read_json(path), time.time() - path.stat().st_mtime
            if Path(record["file"]).exists() if record["file"] else age < TAB_SECONDS:
                ids.update(record["ids"])
            else:
                path.unlink()
    return ids


def _record_of(holder: Holder) -> Path:
    name = ascii(holder.resolve() if isinstance(holder, Path) else holder)
    return OPEN / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
