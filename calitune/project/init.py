"""`calitune init`: a new git and DVC project for the user's images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.files import write_text
from calitune.dataset.sources.suggest import suggest_options
from calitune.pipeline.params import apply_overrides, parse_params
from calitune.project import git, ignore, template


def create_project(
    folder: Path, data: Path, table: str | None, overrides: Sequence[str]
) -> list[str]:
    """Write and commit a project, and return what the user should know.

    Every refusal comes before the first write.
    """
    folder, data = folder.resolve(), data.expanduser().resolve()
    _check_data(folder, data, table)
    inside = data.is_relative_to(folder)
    # Queued experiments run in a copy of the project, where a relative path outside it breaks.
    source = (data.relative_to(folder) if inside else data).as_posix()
    document = template.parameters()
    document.values["data"].update(source=source, table=table)
    document = replace(document, values=apply_overrides(document.values, overrides))
    params = parse_params(document.values)
    files = _files(folder) | {paths.PARAMS.as_posix(): document.text()}
    if taken := [name for name in (*files, "dvc.lock") if os.path.lexists(folder / name)]:
        raise CalituneError(
            f"{folder} already has {', '.join(taken[:3])}, and init never overwrites. "
            "Choose another folder; a subfolder of a repository works."
        )

    folder.mkdir(parents=True, exist_ok=True)
    if not git.in_repository(folder):
        git.run(folder, "git", "init")
    elif git.is_ignored(folder, template.PIPELINE):
        raise CalituneError(f"git ignores {folder}, so a project there could not be committed.")
    # Experiments see only what git or DVC tracks.
    to_add = source if inside and not _is_tracked(folder, source) else None
    own_edits = git.tracked(folder, "--", ignore.NAME) and git.uncommitted(folder, [ignore.NAME])
    write_text(folder / ignore.NAME, ignore.with_rules(folder, to_add))
    new = [*files, *_start_dvc(folder, to_add)]
    for name, text in files.items():
        write_text(folder / name, text)

    notes = suggest_options(data, params.data)
    if own_edits:
        notes.append(f"{ignore.NAME} has new rules beside your uncommitted edits. Commit it too.")
    if not git.has_identity(folder):
        notes.append("git has no user.name and user.email. Set them before `dvc exp run`.")
    names = [name for name in (*new, ignore.NAME) if not (own_edits and name == ignore.NAME)]
    git.commit(folder, names, "Start a calitune project")
    return notes


def _check_data(folder: Path, data: Path, table: str | None) -> None:
    if not data.exists():
        raise CalituneError(f"--data is {data}, which does not exist.")
    if table and not (data / table).is_file():
        raise CalituneError(f"--table names a file inside --data, and there is no {data / table}.")
    for output in [folder / name for name in (*ignore.OUTPUT_FOLDERS, paths.SUMMARY.parent)]:
        if output.is_relative_to(data) or data.is_relative_to(output):
            raise CalituneError(
                f"the pipeline would write into your images at {data}. Put the project beside "
                "them, or the images in a folder of their own such as data/images."
            )
    # DVC hashes every file before calitune sees any, so data.skip_unreadable cannot help.
    files = (Path(parent, name) for parent, _, names in os.walk(data) for name in names)
    if broken := sorted(file for file in files if not file.exists()):
        shown = "".join(f"\n  {link} -> {link.readlink()}" for link in broken[:10])
        raise CalituneError(
            f"DVC stops at a link that leads nowhere, and --data has {len(broken)}. "
            f"Remove them, or restore what they point to:{shown}"
        )


def _files(folder: Path) -> dict[str, str]:
    """Each file's name and text, but for the parameters."""
    # An existing repository's CI is its owner's business.
    wanted = template.COURTESIES + (() if git.in_repository(folder) else template.REVIEW)
    extras = template.extras()
    return {
        template.PIPELINE: template.pipeline().text(),
        **template.scripts(),
        **template.Generated.now().files(),
        **{name: extras[name] for name in wanted if not (folder / name).exists()},
    }


def _is_tracked(folder: Path, source: str) -> bool:
    by_dvc = any((folder / f"{p}.dvc").exists() for p in (source, *Path(source).parents))
    return by_dvc or bool(git.tracked(folder, "--", source))


def _start_dvc(folder: Path, to_add: str | None) -> list[str]:
    """Returns the files that DVC wrote for git."""
    written = []
    if not (folder / ".dvc").exists():
        written += [".dvc/config", ".dvc/.gitignore"]
        written += [] if (folder / ".dvcignore").exists() else [".dvcignore"]
        git.run(folder, *git.DVC, "init", *([] if (folder / ".git").exists() else ["--subdir"]))
    if to_add:
        git.run(folder, *git.DVC, "add", "--no-relink", "--", to_add)
        rules = Path(to_add).with_name(ignore.NAME)
        written += [f"{to_add}.dvc", *([rules.as_posix()] if (folder / rules).exists() else [])]
    return written
