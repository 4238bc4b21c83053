"""`calitune upgrade`: move a project to the installed release, and keep the user's work.

It starts from what the last commit says calitune wrote, and knows its own results in the working
folder. So an upgrade that was cut off at any point is finished by running it again.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from calitune.core.errors import CalituneError, abridge
from calitune.core.files import write_text
from calitune.pipeline.params import parse_params
from calitune.project import git, parameters, pin, settings, template
from calitune.project.documents import Document
from calitune.project.merge import merge_pipelines
from calitune.project.pin import GENERATED, PIPELINE, VERSION_PIN
from calitune.project.template import PARAMS, Generated
from calitune.version import VERSION

_INTERNAL_IMPORT = re.compile(rb"^\s*(from|import) calitune\.", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    name: str
    text: str | None  # None removes the file
    what: str
    warnings: Sequence[str] = ()

    def is_made(self, folder: Path) -> bool:
        wanted = None if self.text is None else pin.digest(self.text.encode())
        return _digest(folder / self.name) == wanted

    def make(self, folder: Path) -> None:
        if self.text is None:
            (folder / self.name).unlink()
        else:
            write_text(folder / self.name, self.text)


@dataclass(frozen=True)
class Upgrade:
    changes: list[Change]
    warnings: list[str]


def upgrade_project(folder: Path) -> Upgrade:
    """Write the changes, and stage them in git. Every refusal comes before the first write."""
    old, new = _open(folder), Generated.now()
    edits = {name: partial(_complete, name) for name in settings.FILES} | {
        PARAMS: partial(_add_parameters, old),
        PIPELINE: partial(_merge_pipeline, old, new),
    }
    changes = [change for name, edit in edits.items() if (change := _edit(folder, name, edit))]
    copies, warnings = _copied_files(folder, old, new)
    changes += copies
    to_overwrite = [change.name for change in changes if not change.is_made(folder)]
    if at_risk := git.uncommitted(folder, to_overwrite):
        raise CalituneError(
            f"there is uncommitted work in {', '.join(at_risk)}, so nothing was changed. "
            "Commit or stash it, and run `calitune upgrade` again."
        )
    # These come last, so that no stage runs in a project that is half upgraded.
    changes += _pins(old, new)

    made = [change for change in changes if not change.is_made(folder)]
    for change in made:
        change.make(folder)
    unstaged = git.unstaged(folder, [change.name for change in changes])
    if unstaged:
        git.stage(folder, unstaged)
    news = [change for change in changes if change in made or change.name in unstaged]
    warnings += [warning for change in news for warning in change.warnings]
    return Upgrade(news, [*warnings, *_own_scripts(folder, new), *_leaks(folder)])


def _open(folder: Path) -> Generated:
    if not (pin.is_pinned(folder) and (folder / PIPELINE).exists() and git.in_repository(folder)):
        raise CalituneError(
            "run this in a project that `calitune init` made: a folder under git, "
            f"with {PIPELINE} and {VERSION_PIN}."
        )
    latest = Generated.parse(git.working(folder, GENERATED))
    if _release(latest.calitune) > _release(VERSION):
        raise CalituneError(
            f"this project is from calitune {latest.calitune}, which is newer than the installed "
            f"{VERSION}. Install that release or a later one."
        )
    is_committed = git.committed(folder, PIPELINE)
    return Generated.parse(git.committed(folder, GENERATED)) if is_committed else latest


def _release(identity: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", identity.partition("+")[0])]


def _digest(path: Path) -> str | None:
    return pin.digest(path.read_bytes()) if path.exists() else None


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


def _add_parameters(old: Generated, text: str) -> Change:
    completed, added = parameters.complete(Document.parse(text, PARAMS), old.parameters)
    parse_params(completed.values)
    listed = ", ".join(f"{name}: {json.dumps(value)}" for name, value in added.items())
    return Change(PARAMS, completed.text() if added else text, f"added {listed}")


def _merge_pipeline(old: Generated, new: Generated, text: str) -> Change:
    if old.pipeline == new.pipeline:
        return Change(PIPELINE, text, "unchanged")
    base, mine = Document.parse("\n".join(old.pipeline), GENERATED), Document.parse(text, PIPELINE)
    merged, warnings = merge_pipelines(base, mine, template.pipeline())
    before, after = (document.values.get("stages", {}) for document in (mine, merged))
    stages = {
        "added": [name for name in after if name not in before],
        "updated": [name for name in after if name in before and after[name] != before[name]],
        "removed": [name for name in before if name not in after],
    }
    said = [f"{verb} {', '.join(names)}" for verb, names in stages.items() if names]
    return Change(PIPELINE, merged.text(), "; ".join(said) or "updated", warnings)


def _copied_files(folder: Path, old: Generated, new: Generated) -> tuple[list[Change], list[str]]:
    """Changes to the scripts and the other copied files, and a warning for each left alone."""
    scripts, extras = template.scripts(), template.extras()
    changes, warnings, edited_scripts = [], [], []
    for name in new.digests | old.digests:
        found, before = _digest(folder / name), old.digests.get(name)
        wanted, text = new.digests.get(name), (scripts | extras).get(name)
        if name in scripts and found in (None, wanted):
            changes.append(Change(name, text, _verb(found and before, wanted)))
        elif wanted == before:
            continue  # this release has nothing new for it
        elif found in (before, wanted):
            changes.append(Change(name, text, _verb(before, wanted)))
        elif found is None:
            continue  # an extra that the user deleted, or never wanted
        elif name in scripts:
            edited_scripts.append(name)
        elif name not in template.COURTESIES:
            this_release = f"this release's is {pin.TEMPLATE / name}" if text else "it is unused"
            warnings.append(f"{name} was edited, so it is left as it is; {this_release}.")
    if edited_scripts:
        example = edited_scripts[0]
        raise CalituneError(
            f"this release would overwrite your edits in {', '.join(edited_scripts)}, so nothing "
            f"was changed. Move each aside, as in `git mv {example} {example}.mine`, run "
            "`calitune upgrade` again, and carry your edits over to the new script."
        )
    return changes, warnings


def _pins(old: Generated, new: Generated) -> list[Change]:
    """Pins are calitune's alone, so whatever they hold is replaced."""
    versions = dict.fromkeys((VERSION_PIN, GENERATED), f"{old.calitune} -> {new.calitune}")
    texts = dict.fromkeys(old.pins) | new.files()
    return [
        Change(name, text, versions.get(name) or _verb(old.pins.get(name), text))
        for name, text in texts.items()
    ]


def _verb(before: str | None, after: str | None) -> str:
    if after is None:
        return "removed"
    return "added" if before is None else "updated"


def _own_scripts(folder: Path, new: Generated) -> list[str]:
    scripts = {f"stages/{path.name}": path for path in sorted(folder.glob("stages/*.py"))}
    return [
        f"{name} imports calitune's internal modules, which a release may move. Check that it runs."
        for name, path in scripts.items()
        if _digest(path) != new.digests.get(name) and _INTERNAL_IMPORT.search(path.read_bytes())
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
