"""What the labelling page sends, how that is saved, and what the page is told in return.

A change is written to corrections.csv before the reply goes out. Sending it twice does no harm.
"""

import hashlib
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.task import JOINER
from calitune.dataset.corrections import CANNOT_TELL, LEAVE_OUT
from calitune.dataset.entries import by_key
from calitune.dataset.misspellings import misspellings
from calitune.dataset.tasks import NO_LABEL
from calitune.labelling.keys import assign_keys
from calitune.labelling.memory import recall, remember
from calitune.labelling.session import Session

MOST_CLASHES = 100  # that are remembered, for the other tabs to show

Labels = list[str] | None  # None is no answer, or no suggestion


class Change(BaseModel):
    id: str
    before: Labels  # the answer that the page showed
    after: Labels
    checked: bool = False  # as a suspect, so that the audit need not ask again
    picture: str = ""  # the digest of what the page showed
    rename: tuple[str, str] | None = None  # the old and the new name, if a class is renamed


class Clash(BaseModel):
    """A change that was refused, since the image had another answer by then."""

    name: str
    tab: str
    id: str
    tried: Labels
    kept: Labels


class Class(BaseModel):
    name: str
    count: int  # of images
    key: str | None
    in_source: bool


class State(BaseModel):
    version: str
    project: str  # tells projects apart in the browser's storage
    name: str
    several: bool  # whether the task is multi-label
    aspect: float  # a usual image's width over its height
    classes: list[Class]
    answers: dict[str, Labels]
    disputed: dict[str, list[str]]  # the cells of images that the file answers in several ways
    checked: list[str]
    taken_back: list[str]  # on purpose, in a tab
    clashes: list[Clash]
    progress: str
    refused: dict[str, str]  # from the id of each change that was not made to the reason
    warnings: list[str]


class Ledger:
    """Applies the tabs' changes. It keeps no answers of its own, and reads the file each time."""

    def __init__(self, session: Session) -> None:
        self._session, self._file = session, session.file
        self._picked: dict[str, str] = {}  # so that an answer that is put back is still random
        self._taken_back: set[str] = set()

    def version(self) -> str:
        """A text that changes whenever there is news for the tabs."""
        status = paths.CORRECTIONS.stat() if paths.CORRECTIONS.exists() else None
        stamp = status and (status.st_ino, status.st_size, status.st_mtime_ns)
        return _digest((stamp, recall("clashes", [])[-1:], os.getpid()))

    def apply(self, changes: Sequence[Change], tab: str) -> State:
        """Make each change whose image still has the answer that the page showed."""
        session, file = self._session, self._file
        with file.locked():
            earlier = file.read()
            self._picked |= earlier.picked
            clashes = [Clash(**each) for each in recall("clashes", [])]
            wanted, refused = {}, {}
            for id, steps in by_key((change.id, change) for change in changes).items():
                now, last = session.labels_in(earlier.cells.get(id)), steps[-1]
                if last.picture not in ("", file.picture(id)):
                    refused[id] = f"{id} is no longer the picture that was shown."
                elif _folded(now) in map(_folded, [steps[0].before, *(s.after for s in steps)]):
                    wanted[id] = last
                else:
                    name = secrets.token_hex(8)
                    clashes.append(Clash(name=name, tab=tab, id=id, tried=last.after, kept=now))
                    what = "taken back" if now is None else f"set to {earlier.cells[id]!r}"
                    refused[id] = (
                        f"In another tab or an editor, the answer for {id} was {what}. That was "
                        "kept; answer again to replace it."
                    )
            refused |= self._save(list(wanted.values()))
            corrections = file.read() if wanted else earlier
            counts = file.counts(corrections)
            classes = list(dict.fromkeys([*file.reader.classes, *counts]))
            renames = dict.fromkeys(change.rename for change in changes if change.rename)
            keys = assign_keys(classes, recall("keys", {}), renames)
            remember("keys", keys)
            remember("clashes", [clash.model_dump() for clash in clashes[-MOST_CLASHES:]])
            version = self.version()
        return State(
            version=version,
            project=_digest(Path.cwd()),
            name=Path.cwd().name,
            several=session.task_name == "multi",
            aspect=session.aspect,
            classes=[
                Class(name=n, count=counts[n], key=keys.get(n), in_source=n in file.reader.classes)
                for n in classes
            ],
            answers={id: session.labels_in(cell) for id, cell in corrections.cells.items()},
            disputed=corrections.disputed,
            checked=sorted(file.checked()),
            taken_back=sorted(self._taken_back),
            clashes=clashes,
            progress=session.progress(corrections).describe(),
            refused=refused,
            warnings=list(misspellings(counts, counts.keys() - file.counts(earlier).keys())),
        )

    def _save(self, changes: Sequence[Change]) -> dict[str, str]:
        """Returns why any was refused. One bad change must not hold back the others for ever."""
        given = {change.id: change.after for change in changes if change.after is not None}
        gone = {change.id for change in changes} - given.keys()
        try:
            if given:
                self._file.record({id: self._cell(it) for id, it in given.items()}, self._picked)
        except CalituneError as error:
            if len(changes) == 1:
                return {changes[0].id: str(error)}
            half = len(changes) // 2
            return self._save(changes[:half]) | self._save(changes[half:])
        self._file.take_back(gone)
        self._file.note_checked({change.id: change.checked for change in changes})
        self._taken_back = self._taken_back - given.keys() | gone
        return {}

    def _cell(self, labels: list[str]) -> str:
        if any(JOINER in name for name in labels if name not in self._file.reader.classes):
            raise CalituneError(f"A name cannot hold {JOINER!r}, which stands between labels.")
        if len(labels) > 1 and (
            words := {CANNOT_TELL, LEAVE_OUT, NO_LABEL} & {*map(str.casefold, labels)}
        ):
            raise CalituneError(
                f"{min(words)!r} is a whole answer, and cannot be one of several labels."
            )
        return JOINER.join(sorted(labels)) or NO_LABEL


def _folded(labels: Labels) -> set[str] | None:
    return None if labels is None else {name.casefold() for name in labels}


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
