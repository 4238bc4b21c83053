"""`calitune upgrade`: move a project to the installed release, and keep the user's work."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.files import write_text
from calitune.pipeline.params import parse_params
from calitune.project import git, ignore, installed, parameters, template
from calitune.project.documents import Document
from calitune.project.merge import merge_pipelines
from calitune.project.pin import GENERATED
from calitune.project.template import PIPELINE, Generated
from calitune.version import VERSION

_INTERNAL_IMPORT = re.compile(rb"^\s*(from|import) calitune\.", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    name: str
    text: str | None  # None removes the file
    what: str


@dataclass(frozen=True)
class Upgrade:
    changes: list[Change]
    warnings: list[str]


def upgrade_project(folder: Path) -> Upgrade:
    """Write the changes, and stage them in git. Every refusal comes before the first write."""
    old, new = _open(folder), Generated.now()
    file_changes, left_alone = _copied_files(folder, old, new)
    changes = [
        *_if_different(
            folder, ignore.NAME, ignore.with_rules(folder), "keeps out images and weights"
        ),
        *_parameters(folder, old),
        *_pipeline(folder, old),
        *file_changes,
    ]
    if at_risk := git.uncommitted(folder, [change.name for change in changes]):
        raise CalituneError(
            f"there is uncommitted work in {', '.join(at_risk)}, so nothing was changed. "
            "Commit or stash it, and run `calitune upgrade` again."
        )
    # The record is written last: an upgrade that is cut off is finished by running it again.
    for name, text in new.files().items():
        changes += _if_different(folder, name, text, f"{old.calitune} -> {new.calitune}")

    for change in changes:
        if change.text is None:
            (folder / change.name).unlink()
        else:
            write_text(folder / change.name, change.text)
    if changes:
        git.stage(folder, [change.name for change in changes])
    return Upgrade(changes, [*left_alone, *_own_scripts(folder, new), *_leaks(folder)])


def _open(folder: Path) -> Generated:
    has_pin = (folder / paths.VERSION_PIN).exists() or (folder / GENERATED).exists()
    if not (has_pin and (folder / PIPELINE).exists() and git.in_repository(folder)):
        raise CalituneError(
            "run this in a project that `calitune init` made: a folder under git, "
            f"with {PIPELINE} and {paths.VERSION_PIN}."
        )
    old = Generated.in_project(folder)
    if _release(old.calitune) > _release(VERSION):
        raise CalituneError(
            f"this project is from calitune {old.calitune}, which is newer than the installed "
            f"{VERSION}. Install that release or a later one."
        )
    return old


def _release(pin: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", pin.partition("+")[0])]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CalituneError(f"{path.name} is not UTF-8, which DVC needs. Save it so.") from None


def _if_different(folder: Path, name: str, text: str, what: str) -> list[Change]:
    same = _digest(folder / name) == installed.digest(text.encode())
    return [] if same else [Change(name, text, what)]


def _digest(path: Path) -> str | None:
    return installed.digest(path.read_bytes()) if path.exists() else None


def _parameters(folder: Path, old: Generated) -> list[Change]:
    mine = Document.parse(_read(folder / paths.PARAMS), paths.PARAMS)
    completed, added = parameters.complete(mine, old.parameters)
    parse_params(completed.values)
    if not added:
        return []
    settings = ", ".join(f"{name}: {json.dumps(value)}" for name, value in added.items())
    return [Change(paths.PARAMS.as_posix(), completed.text(), f"added {settings}")]


def _pipeline(folder: Path, old: Generated) -> list[Change]:
    base = Document.parse("\n".join(old.pipeline), GENERATED)
    mine = Document.parse(_read(folder / PIPELINE), PIPELINE)
    merged = merge_pipelines(base, mine, template.pipeline())
    if merged.values == mine.values:
        return []
    before, after = (document.values.get("stages", {}) for document in (mine, merged))
    stages = {
        "added": [name for name in after if name not in before],
        "updated": [name for name in after if name in before and after[name] != before[name]],
        "removed": [name for name in before if name not in after],
    }
    said = [f"{verb} {', '.join(names)}" for verb, names in stages.items() if names]
    return [Change(PIPELINE, merged.text(), "; ".join(said) or "updated")]


def _copied_files(folder: Path, old: Generated, new: Generated) -> tuple[list[Change], list[str]]:
    """Changes to the scripts and the other copied files, and a warning for each left alone."""
    scripts, extras = template.scripts(), template.extras()
    changes, warnings, edited_scripts = [], [], []
    for name in new.digests | old.digests:
        found, before = _digest(folder / name), old.digests.get(name)
        wanted, text = new.digests.get(name), (scripts | extras).get(name)
        if found == wanted:
            continue
        if found is None:
            # An extra that is missing was deleted by the user, or never wanted.
            if name in scripts or before is None:
                changes.append(Change(name, text, "added"))
        elif found == before:
            changes.append(Change(name, text, "updated" if wanted else "removed"))
        elif wanted == before:
            continue  # edited, and this release has nothing new for it
        elif name in scripts:
            edited_scripts.append(name)
        elif name not in template.COURTESIES:
            this_release = (
                f"this release's is {installed.TEMPLATE / name}" if text else "it is unused"
            )
            warnings.append(f"{name} was edited, so it is left as it is; {this_release}.")
    if edited_scripts:
        example = edited_scripts[0]
        raise CalituneError(
            f"this release would overwrite your edits in {', '.join(edited_scripts)}, so nothing "
            f"was changed. Move each aside, as in `git mv {example} {example}.mine`, run "
            "`calitune upgrade` again, and carry your edits over to the new script."
        )
    return changes, warnings


def _own_scripts(folder: Path, new: Generated) -> list[str]:
    scripts = {f"stages/{path.name}": path for path in sorted(folder.glob("stages/*.py"))}
    return [
        f"{name} imports calitune's internal modules, which a release may move. Check that it runs."
        for name, path in scripts.items()
        if _digest(path) != new.digests.get(name) and _INTERNAL_IMPORT.search(path.read_bytes())
    ]


def _leaks(folder: Path) -> list[str]:
    if not (names := ignore.leaks(folder)):
        return []
    shown = "".join(f"\n  {name}" for name in names[:20])
    more = f"\n  and {len(names) - 20} more" if len(names) > 20 else ""
    return [
        f"git tracks files where images and weights are kept:{shown}{more}\n"
        "`git rm -r --cached PATH` stops that. They stay in earlier commits, so rewrite the "
        "history before you share it."
    ]
