"""`calitune upgrade`: move a project to the installed release, and keep the user's work.

It starts from the release that the last commit names, and recognises its own results in the working
folder. So an upgrade that was cut off at any point is finished by running it again.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from calitune.core import git, paths
from calitune.core.errors import CalituneError, abridge
from calitune.core.files import write_text
from calitune.core.fingerprints import text_digest
from calitune.migrations import projects as released
from calitune.migrations.projects import RECORD
from calitune.pipeline.params import own_sections, parse_params
from calitune.project import parameters, pin, round_trip, settings, template
from calitune.project.pin import VERSION_PIN
from calitune.project.stages import replace_stages, without_retired_stages
from calitune.project.template import LOCK, PARAMS, PIPELINE
from calitune.version import VERSION

SET_ASIDE = "edited-scripts"
_INTERNAL_IMPORT = re.compile(rb"^\s*(from|import) calitune\.", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    name: str
    text: str | None  # None removes the file
    what: str
    warnings: Sequence[str] = ()
    moves_to: str | None = None  # in place of being removed

    def is_made(self, folder: Path) -> bool:
        wanted = None if self.text is None else text_digest(self.text.encode())
        return _digest(folder / self.name) == wanted

    def make(self, folder: Path) -> None:
        if self.text is not None:
            write_text(folder / self.name, self.text)
        elif self.moves_to:
            (folder / self.moves_to).parent.mkdir(exist_ok=True)
            (folder / self.name).rename(folder / self.moves_to)
        else:
            (folder / self.name).unlink()


@dataclass(frozen=True)
class Upgrade:
    changes: list[Change]
    warnings: list[str]


def upgrade_project(folder: Path) -> Upgrade:
    """Write the changes, and stage them in git. Every refusal comes before the first write."""
    release, digests = _open(folder)
    edits: dict[str, Callable[[str], Change]]
    edits = {name: partial(_complete, name) for name in settings.FILES}
    edits |= {PARAMS: partial(_add_parameters, release), PIPELINE: _new_stages}
    changes = [change for name, edit in edits.items() if (change := _edit(folder, name, edit))]
    to_overwrite = [change.name for change in changes if not change.is_made(folder)]
    if at_risk := git.uncommitted(folder, to_overwrite):
        raise CalituneError(
            f"there is uncommitted work in {', '.join(at_risk)}, so nothing was changed. "
            "Commit or stash it, and run `calitune upgrade` again."
        )
    pipeline, _ = replace_stages(git.working(folder, PIPELINE))
    if git.working(folder, LOCK) and (change := _edit(folder, LOCK, partial(_prune, pipeline))):
        changes.append(change)
    extras, warnings = _extras(folder, release, digests)
    changes += [*extras, *_retired_files(folder, digests)]
    # The pins come last, so that no stage runs in a project that is half upgraded.
    for name, value in reversed(pin.pins().items()):
        what = f"{release} -> {value}" if name == VERSION_PIN else "updated"
        changes.append(Change(name, f"{value}\n", what))

    made = [change for change in changes if not change.is_made(folder)]
    for change in made:
        change.make(folder)
    _remove_empty_folders(folder)
    names = [name for change in changes for name in (change.name, change.moves_to) if name]
    if unstaged := git.unstaged(folder, names):
        git.stage(folder, unstaged)
    news = [change for change in changes if change in made or change.name in unstaged]
    warnings += [warning for change in news for warning in change.warnings]
    return Upgrade(news, [*warnings, *_own_scripts(folder), *_leaks(folder)])


def _open(folder: Path) -> tuple[str, set[str]]:
    """The release that wrote the project, and the digests of files that nobody has edited."""
    is_pinned = pin.is_pinned(folder) or (folder / RECORD).exists()
    if not (is_pinned and (folder / PIPELINE).exists() and git.in_repository(folder)):
        raise CalituneError(
            "run this in a project that `calitune init` made: a folder under git, "
            f"with {PIPELINE} and {VERSION_PIN}."
        )
    if _numbers(pinned := git.working(folder, VERSION_PIN).strip()) > _numbers(VERSION):
        raise CalituneError(
            f"this project is from calitune {pinned}, which is newer than the installed "
            f"{VERSION}. Install that release or a later one."
        )
    read = partial(git.committed if git.committed(folder, PIPELINE) else git.working, folder)
    release = released.release_of(read(VERSION_PIN).strip(), read(RECORD), read(PIPELINE))
    return release or VERSION, released.released_digests(read(RECORD))


def _numbers(release: str) -> list[int]:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", release)
    return list(map(int, found.groups())) if found else []


def _digest(path: Path) -> str | None:
    return text_digest(path.read_bytes()) if path.exists() else None


def _edit(folder: Path, name: str, edit: Callable[[str], Change]) -> Change | None:
    """The change to a file that the user edits too, or None if it needs none."""
    current, committed = git.working(folder, name), git.committed(folder, name)
    if current != committed:
        with suppress(CalituneError):  # the user may have mended what is wrong in the commit
            if (earlier := edit(committed)).text == current:
                return earlier
    change = edit(current)
    return None if change.text == current else change


def _complete(name: str, text: str) -> Change:
    complete, what = settings.FILES[name]
    return Change(name, complete(text), what)


def _add_parameters(release: str, text: str) -> Change:
    later = [name for name in released.OLD_BEHAVIOUR if _numbers(name) > _numbers(release)]
    kept = {
        key: value for name in later[::-1] for key, value in released.OLD_BEHAVIOUR[name].items()
    }
    values = round_trip.load(text, PARAMS)
    added = parameters.complete(values, kept)
    parse_params(own_sections(values))
    listed = ", ".join(f"{name}: {json.dumps(value)}" for name, value in added.items())
    warnings = [each for key, each in released.NEW_BEHAVIOUR.items() if key in added]
    return Change(PARAMS, round_trip.dump(values) if added else text, f"added {listed}", warnings)


def _new_stages(text: str) -> Change:
    new, warnings = replace_stages(text)
    is_same = round_trip.load(new, PIPELINE) == round_trip.load(text, PIPELINE)
    return Change(PIPELINE, text if is_same else new, "has this release's stages", warnings)


def _prune(pipeline: str, text: str) -> Change:
    return Change(LOCK, without_retired_stages(text, pipeline), "forgets the stages that are gone")


def _extras(folder: Path, release: str, digests: set[str]) -> tuple[list[Change], list[str]]:
    """Changes to the other files that `init` writes, and a warning for each that is left alone."""
    changes, warnings = [], []
    for name, text in template.extras().items():
        found, wanted = _digest(folder / name), text_digest(text.encode())
        is_new = _numbers(release) < _numbers(released.ADDED_FILES.get(name, ""))
        if found in (wanted, *digests) or (found is None and is_new):
            changes.append(Change(name, text, "added" if is_new else "updated"))
        elif found and name in template.REVIEW and wanted not in digests:
            warnings.append(
                f"{name} was edited, so it is left as it is. This release's is "
                f"{paths.TEMPLATE / name}."
            )
    return changes, warnings


def _retired_files(folder: Path, digests: set[str]) -> Iterator[Change]:
    """Scripts and pins that a project no longer has. An edited script is set aside."""
    present = (path.relative_to(folder).as_posix() for path in folder.glob("stages/*.py"))
    unused = [] if _own_files(folder) else ["stages/.gitignore"]
    for name in sorted({*git.files(folder, "--", "stages", "pins"), *present}):
        aside = f"{SET_ASIDE}/{Path(name).name}"
        if released.SCRIPT.fullmatch(name):
            found, is_taken = _digest(folder / name), (folder / aside).exists()
            if found in digests or not (found or is_taken):
                yield Change(name, None, "removed")
                continue
            if found and is_taken:
                raise CalituneError(f"{name} would be set aside as {aside}, which exists. Move it.")
            warning = (
                f"you edited {name}, which no longer runs: stages now run from the installed "
                f"calitune. Your script is kept as {aside}."
            )
            yield Change(name, None, f"set aside as {aside}", [warning], aside)
        elif name == RECORD or released.PIN.fullmatch(name) or name in unused:
            yield Change(name, None, "removed")


def _own_files(folder: Path) -> list[Path]:
    scripts = sorted(folder.glob("stages/*.py"))
    return [path for path in scripts if not released.SCRIPT.fullmatch(f"stages/{path.name}")]


def _remove_empty_folders(folder: Path) -> None:
    shutil.rmtree(folder / "stages/__pycache__", ignore_errors=True)
    for name in ("stages", "pins"):
        with suppress(OSError):  # it holds the user's own files
            (folder / name).rmdir()


def _own_scripts(folder: Path) -> list[str]:
    return [
        f"stages/{path.name} imports calitune's internal modules, which a release may move. Check "
        "that it runs."
        for path in _own_files(folder)
        if _INTERNAL_IMPORT.search(path.read_bytes())
    ]


def _leaks(folder: Path) -> list[str]:
    if not (names := settings.leaks(folder)):
        return []
    shown = abridge(names, 20, "\n  ")
    return [
        f"git tracks files where images and weights are kept:\n  {shown}\n"
        "`git rm -r --cached PATH` stops that. They stay in earlier commits, so rewrite the "
        "history before you share it."
    ]
