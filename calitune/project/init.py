"""`calitune init`: a new git and DVC project for the user's images.

Each step accepts its own earlier result, so an init that was cut off is finished by another.
"""

import locale
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from calitune.core import git, paths
from calitune.core.errors import CalituneError
from calitune.core.files import write_text
from calitune.core.params import with_values
from calitune.dataset.sources.suggest import suggest_options
from calitune.pipeline.params import REMOTE, Params, apply_overrides, parse_params
from calitune.project import pin, round_trip, settings, template
from calitune.project.defaults import choose_backbone, choose_size
from calitune.project.settings import GITIGNORE
from calitune.reporting.findings import message_of

# With .dvc/config, this is all that `dvc init` leaves for git, and all that a clone starts from.
DVC_GITIGNORE = {".dvc/.gitignore": "/config.local\n/tmp\n/cache\n"}


def create_project(
    folder: Path,
    data: Path | None,
    table: str | None,
    overrides: Sequence[str],
    unlabelled: Path | None = None,
) -> list[str]:
    """Write and commit a project, and return what the user should know.

    Every refusal comes before the first write.
    """
    folder = folder.resolve()
    inputs = _inputs(folder, data, table, unlabelled)
    values = template.parameters()
    values["data"].update(inputs, table=table)
    values = apply_overrides(values, overrides)
    params = parse_params(values)
    is_new = git.needs_init(folder)
    files = _files(folder, round_trip.dump(values), is_new)
    _check_nothing_is_overwritten(folder, files)
    given = [each.partition("=")[0] for each in overrides]
    backbone, notes = choose_backbone(params, given)
    size, said = choose_size(_seen_from(folder, params), given)
    notes += said
    places, remotes = _by_remote(
        folder, {k: v for k, v in inputs.items() if f"data.{k}" not in given}
    )
    files[template.PARAMS] = round_trip.dump(with_values(values, backbone | size | places))
    if _is_free(folder / "README.md", readme := template.clone_guide(folder.name, remotes)):
        files["README.md"] = readme
    _check_agrees_with_earlier_init(folder, files)

    folder.mkdir(parents=True, exist_ok=True)
    if is_new:
        git.run(folder, "git", "init")
    elif git.is_ignored(folder, template.PIPELINE):
        raise CalituneError(f"git ignores {folder}, so a project there could not be committed.")
    to_add = _to_add(folder, inputs.values())
    completed, edited = _settings(folder, to_add)
    completed[".dvc/config"] = settings.with_remotes(completed[".dvc/config"], remotes)
    for name, text in (completed | files).items():
        write_text(folder / name, text)
    written = [*completed, *files, *(name for each in to_add for name in _dvc_add(folder, each))]

    if data:
        found = suggest_options(folder / inputs["source"], params.data)
        notes += [each if isinstance(each, str) else message_of(each) for each in found]
    notes += [f"{name} has new lines beside uncommitted edits. Commit it too." for name in edited]
    if not git.has_identity(folder):
        notes.append("git has no user.name and user.email. Set them before `dvc exp run`.")
    git.commit(folder, [name for name in written if name not in edited], "Start a calitune project")
    return notes


def _inputs(
    folder: Path, data: Path | None, table: str | None, unlabelled: Path | None
) -> dict[str, str]:
    """The values of data.source and, if it is given, of data.unlabelled."""

    def checked(option: str, given: Path) -> str:
        path = given.expanduser().resolve()
        _check_images(folder, path, option)
        # Queued experiments run in a copy of the project, where a relative path outside it breaks.
        return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()

    inputs = {"unlabelled": checked("--unlabelled", unlabelled)} if unlabelled else {}
    if unlabelled and not (folder / inputs["unlabelled"]).is_dir():
        raise CalituneError(f"--unlabelled is {unlabelled}; it must be a folder of images.")
    if data:
        inputs["source"] = checked("--data", data)
    elif unlabelled and not table:
        inputs["source"] = inputs["unlabelled"]  # which says that no image has a label
    else:
        wanted = "--table needs" if table else "give your images as --unlabelled, or as"
        raise CalituneError(f"{wanted} --data, the folder of those that have labels.")
    if table and not (path := folder / inputs["source"] / table).is_file():
        raise CalituneError(f"--table names a file inside --data, and there is no {path}.")
    return inputs


def _by_remote(folder: Path, inputs: dict[str, str]) -> tuple[dict[str, object], dict[str, str]]:
    """Parameters that name folders outside the project through DVC's remotes, and those remotes.

    Each clone can then keep its copy anywhere, with the same params.yaml and dvc.lock.
    """
    places: dict[str, object] = {}
    remotes: dict[str, str] = {}
    configs = [git.working(folder, name) for name in (".dvc/config", ".dvc/config.local")]
    for key, name in {"source": "images", "unlabelled": "unlabelled"}.items():
        if not (path := Path(inputs.get(key, ""))).is_absolute():
            continue
        top, below = (path, "") if path.is_dir() else (path.parent, f"/{path.name}")
        url = top.as_posix()
        name = next((known for known, each in remotes.items() if each == url), name)
        is_free = all(settings.url_of_remote(text, name) in (None, url) for text in configs)
        # DVC reads its configuration in the locale's encoding, which on Windows is not UTF-8.
        if is_free and url.encode(locale.getpreferredencoding(False), "replace") == os.fsencode(
            url
        ):
            places[f"data.{key}"], remotes[name] = f"{REMOTE}{name}{below}", url
    return places, remotes


def _seen_from(folder: Path, params: Params) -> Params:
    """The parameters with their paths made absolute, since the project may not exist yet."""
    unlabelled = folder / str(params.data.unlabelled)
    inputs = {"source": str(folder / params.data.source), "unlabelled": None}
    inputs |= {"unlabelled": str(unlabelled)} if unlabelled.is_dir() else {}
    return params.model_copy(update={"data": params.data.model_copy(update=inputs)})


def _to_add(folder: Path, inputs: Iterable[str]) -> list[str]:
    """Experiments see only what git or DVC tracks, and data/unlabelled, which `prepare` copies."""
    inside = {Path(name) for name in inputs if not Path(name).is_absolute()} - {paths.UNLABELLED}
    outermost = sorted(path.as_posix() for path in inside if inside.isdisjoint(path.parents))
    return [name for name in outermost if not _is_tracked(folder, name)]


def _check_images(folder: Path, data: Path, option: str) -> None:
    if not data.exists():
        raise CalituneError(f"{option} is {data}, which does not exist.")
    for output in [folder / name for name in (*settings.OUTPUT_FOLDERS, paths.SUMMARY.parent)]:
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
            f"DVC stops at a link that leads nowhere, and {option} has {len(broken)}. "
            f"Remove them, or restore what they point to:{shown}"
        )


def _files(folder: Path, params: str, is_new: bool) -> dict[str, str]:
    """Each file's name and text. The pin comes first, and so marks an init that has begun."""
    extras = DVC_GITIGNORE | template.extras()
    # An existing repository's CI is its owner's business.
    wanted = [name for name in extras if is_new or name not in template.REVIEW]
    return {
        **{name: f"{value}\n" for name, value in pin.pins().items()},
        template.PIPELINE: template.pipeline(),
        template.PARAMS: params,
        **{name: extras[name] for name in wanted if _is_free(folder / name, extras[name])},
    }


def _is_free(path: Path, text: str) -> bool:
    """Whether writing `text` there loses nothing."""
    return not os.path.lexists(path) or (path.is_file() and path.read_bytes() == text.encode())


def _taken(folder: Path, files: dict[str, str]) -> list[str]:
    return [name for name, text in files.items() if not _is_free(folder / name, text)]


def _check_nothing_is_overwritten(folder: Path, files: dict[str, str]) -> None:
    has_run, taken = (folder / "dvc.lock").exists(), _taken(folder, files)
    if pin.is_pinned(folder) and (has_run or git.committed(folder, pin.VERSION_PIN)):
        raise CalituneError(
            f"{folder} is a calitune project already, and init never overwrites. Run `dvc repro` "
            "there, after `calitune plan --minutes N --apply` if you have a time budget."
        )
    if has_run or (taken and not pin.is_pinned(folder)):
        raise CalituneError(
            f"{folder} already has {', '.join(taken[:3]) or 'dvc.lock'}, and init never "
            "overwrites. Choose another folder; a subfolder of a repository works."
        )


def _check_agrees_with_earlier_init(folder: Path, files: dict[str, str]) -> None:
    if taken := _taken(folder, files):
        raise CalituneError(
            f"an earlier init in {folder} did not finish, and this one would overwrite "
            f"{', '.join(taken)}. Repeat the earlier command, or move that away and run this again."
        )


def _is_tracked(folder: Path, source: str) -> bool:
    # Its own pointer counts only once committed, since a `dvc add` may have been cut off.
    by_a_parent = any((folder / f"{parent}.dvc").exists() for parent in Path(source).parents)
    by_dvc = by_a_parent or git.committed(folder, f"{source}.dvc")
    return bool(by_dvc or git.files(folder, "--", source))


def _settings(folder: Path, to_add: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Each settings file's new text, and the files whose other edits are not ours to commit."""
    completed, edited = {}, []
    for name, (complete, _) in settings.FILES.items():
        current, committed = git.working(folder, name), git.committed(folder, name)
        completed[name] = complete(current)
        if committed and completed[name] != complete(committed):
            edited.append(name)
    hidden = [name for name in to_add if "/" in name and git.is_ignored(folder, f"{name}.dvc")]
    if hidden:
        completed[GITIGNORE] = git.working(folder, GITIGNORE)
    for top in sorted({name.partition("/")[0] for name in hidden}):
        completed[GITIGNORE] = settings.with_visible_pointer(completed[GITIGNORE], top)
    return completed, edited


def _dvc_add(folder: Path, source: str) -> list[str]:
    """Returns the files that DVC wrote for git."""
    git.run(folder, sys.executable, "-m", "dvc", "add", "--no-relink", "--", source)
    rules = Path(source).with_name(GITIGNORE)
    return [f"{source}.dvc", *([rules.as_posix()] if (folder / rules).exists() else [])]
