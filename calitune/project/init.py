"""A project of one's own, derived from this repository's dvc.yaml, params.yaml and stages/."""

import io
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.files import write_text
from calitune.params import apply_overrides, parse_params
from calitune.project import git, ignore

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the template inside the package; in a checkout it is the checkout.
TEMPLATE = _PACKAGE / "template" if (_PACKAGE / "template").is_dir() else _PACKAGE.parent
COURTESIES = (".gitattributes", "weights/README.md")
REVIEW = (".github/review.py", ".github/workflows/review.yml")


def create_project(folder: Path, data: Path, table: str | None, overrides: Sequence[str]) -> None:
    """Write and commit a project. Every refusal comes before the first write."""
    folder, data = folder.resolve(), data.expanduser().resolve()
    _check_data(folder, data, table)
    inside = data.is_relative_to(folder)
    # Queued experiments run in a copy of the project, where a relative path outside it breaks.
    source = (data.relative_to(folder) if inside else data).as_posix()
    files = _files(source, table, overrides)
    in_repository = git.in_repository(folder)
    # The user's own version of a courtesy file wins, and an existing repository's CI is theirs.
    for name in (*COURTESIES, *([] if in_repository else REVIEW)):
        if not (folder / name).exists():
            files[name] = (TEMPLATE / name).read_text(encoding="utf-8")
    if taken := [name for name in (*files, "dvc.lock") if os.path.lexists(folder / name)]:
        raise CalituneError(
            f"{folder} already has {', '.join(taken[:3])}, and init never overwrites. "
            "Choose another folder; a subfolder of a repository works."
        )

    folder.mkdir(parents=True, exist_ok=True)
    if not in_repository:
        git.run(folder, "git", "init")
    elif git.is_ignored(folder, "dvc.yaml"):
        raise CalituneError(f"git ignores {folder}, so a project there could not be committed.")
    # Experiments see only what git or DVC tracks.
    to_add = source if inside and not _is_tracked(folder, source) else None
    new = [*files, ignore.NAME]
    rules = ignore.with_rules(folder, to_add)
    (folder / ignore.NAME).write_text(rules, encoding="utf-8", errors="surrogateescape")
    if not (folder / ".dvc").exists():
        new += [".dvc/config", ".dvc/.gitignore"]
        new += [] if (folder / ".dvcignore").exists() else [".dvcignore"]
        git.run(folder, *git.DVC, "init", *([] if (folder / ".git").exists() else ["--subdir"]))
    if to_add:
        git.run(folder, *git.DVC, "add", "--no-relink", "--", source)
        beside = Path(source).with_name(ignore.NAME)
        new += [f"{source}.dvc", *([str(beside)] if (folder / beside).exists() else [])]
    for name, text in files.items():
        write_text(folder / name, text)
    if not git.has_identity(folder):
        print("git has no user.name and user.email. Set them before you run `dvc exp run`.")
    git.commit(folder, new, "Start a calitune project")


def _check_data(folder: Path, data: Path, table: str | None) -> None:
    if not data.exists():
        raise CalituneError(f"--data is {data}, which does not exist.")
    if table and not (data / table).is_file():
        raise CalituneError(f"--table names a file inside --data, and there is no {data / table}.")
    outputs = (paths.PREPARED, paths.logits("probe", "val").parent, paths.BUNDLE, paths.SUMMARY)
    if any((folder / output).is_relative_to(data) for output in outputs):
        raise CalituneError(
            f"the pipeline would write into your images at {data}. Put the project beside "
            "them, or the images in a folder of their own such as data/images."
        )


def _files(source: str, table: str | None, overrides: Sequence[str]) -> dict[str, str]:
    """Each file's name and text."""
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )

    def dump(document: Any) -> str:
        yaml.dump(document, text := io.StringIO())
        return text.getvalue()

    params = yaml.load(TEMPLATE / paths.PARAMS)
    params["data"].update(source=source, table=table)
    parse_params(apply_overrides(params, overrides))
    pipeline = yaml.load(TEMPLATE / "dvc.yaml")
    del pipeline["stages"]["example"]
    for entry in pipeline["stages"].values():
        stage = entry.get("do", entry)
        own = [dep for dep in stage["deps"] if not dep.startswith("calitune/")]
        stage["deps"] = [*own, str(paths.VERSION_PIN)]
    scripts = [p for p in sorted(TEMPLATE.glob("stages/*.py")) if p.stem != "example"]
    return {
        "dvc.yaml": dump(pipeline),
        str(paths.PARAMS): dump(params),
        str(paths.VERSION_PIN): version("calitune") + "\n",
        "stages/.gitignore": "__pycache__/\n",
        **{f"stages/{script.name}": script.read_text(encoding="utf-8") for script in scripts},
    }


def _is_tracked(folder: Path, source: str) -> bool:
    by_dvc = any((folder / f"{p}.dvc").exists() for p in (source, *Path(source).parents))
    return by_dvc or bool(git.tracked(folder, "--", source))
