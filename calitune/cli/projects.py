"""`init`, `fetch` and `upgrade`: make a project, and move it to another release."""

import sys
import time
from contextlib import chdir
from pathlib import Path
from shlex import quote
from typing import Annotated, Literal

from typer import Argument, Option

from calitune.cli.options import Minutes, Overrides
from calitune.cli.tools import show_plan
from calitune.core import paths
from calitune.core.user_files import new_folder


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the project goes.")],
    data: Annotated[
        Path | None, Option(help="Your labelled images: a folder or an .npz file.")
    ] = None,
    table: Annotated[str | None, Option(help="A label table inside that folder.")] = None,
    unlabelled: Annotated[Path | None, Option(help="A folder of images without labels.")] = None,
    minutes: Minutes = None,
    overrides: Overrides = None,
) -> None:
    """Make a git and DVC project for your own images."""
    started = time.perf_counter()
    from calitune.core import git
    from calitune.project.init import create_project

    for note in create_project(folder, data, table, overrides or [], unlabelled):
        print(note)
    if minutes is not None:
        with chdir(folder):
            show_plan(started, minutes=minutes, overrides=overrides, apply=True)
        git.commit(folder, [paths.PARAMS.name], f"Plan a run of {minutes:g} minutes")
    steps = [f"cd {quote(str(folder))}", *([] if data else ["calitune label"]), "dvc repro"]
    print("The project is committed. Next:", *steps, sep="\n  ")


def upgrade() -> None:
    """Move the project in this folder to the installed calitune, keeping your edits."""
    from calitune.project.upgrade import upgrade_project

    result = upgrade_project(Path.cwd())
    for change in result.changes:
        print(f"{change.name}: {change.what}")
    if result.changes:
        steps = ["git diff --staged", 'git commit -m "Upgrade calitune"', "dvc repro"]
        print("\nThe changes are staged. Next:", *steps, sep="\n  ")
    else:
        print("The project is up to date.")
    for warning in result.warnings:
        print(f"\nwarning: {warning}", file=sys.stderr)


def fetch(
    name: Annotated[Literal["digits", "cifar10", "eurosat"], Argument(help="The data set.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a public data set as class folders."""
    from calitune.dataset import public

    writers = {
        "digits": public.write_digits,
        "cifar10": public.write_cifar10,
        "eurosat": public.write_eurosat,
    }
    with new_folder(folder) as scratch:
        writers[name](scratch)
    print(f"Wrote {name} to {folder}. Set data.source to that folder to train on it.")
