"""The frame around every stage's script, for `dvc repro` and `calitune.fit` alike."""

import runpy
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import yaml

from calitune.core import paths, progress
from calitune.core.cache import Cache
from calitune.core.errors import CalituneError, is_disk_full, plain_errors
from calitune.core.facts import Facts
from calitune.core.startup import begin_process
from calitune.core.workspace import Workspace
from calitune.dataset.walk import find_images
from calitune.pipeline.inputs import unchanged_inputs
from calitune.pipeline.params import Params, load_params
from calitune.pipeline.streams import print_as_utf8
from calitune.reporting.findings import as_lines

Main = Callable[[Params, Workspace], None]


def run_stage(main: Main) -> None:
    """Run a script as a program, in the project that is the working directory.

    All of params.yaml is checked, not the stage's part alone, so the first stage to run
    reports a bad value before anything trains.
    """
    begin_process()
    print_as_utf8()
    with plain_errors(), progress.shown(sys.stdout):
        stage = Path(main.__code__.co_filename).stem
        params, workspace = load_params(paths.PARAMS, needs_images=stage == "prepare"), Workspace()
        if params.data.unlabelled == paths.UNLABELLED.as_posix() and stage != "example":
            _fetch_unlabelled(stage, workspace)
        with unchanged_inputs(stage, params):
            _with_room(main, params, workspace)


def _fetch_unlabelled(stage: str, workspace: Workspace) -> None:
    """An experiment's copy of the project lacks git-ignored images until `prepare` fetches them.

    DVC skips `prepare` there if data/unlabelled was empty when it last ran.
    """
    original, own = workspace.original / paths.UNLABELLED, paths.UNLABELLED
    if stage == "prepare":
        from calitune.dataset.sources.unlabelled import complete_own_folder  # slow to import

        complete_own_folder(workspace.original)
        return
    is_copy = original.is_dir() and original.resolve() != own.resolve()
    if is_copy and any(find_images(original)) and not any(find_images(own)):
        raise CalituneError(
            f"this experiment would run without the images of {own}, which DVC has not seen yet. "
            "Run `dvc repro prepare` in the project, and then start or queue the experiment again."
        )


def _with_room(main: Main, params: Params, workspace: Workspace) -> None:
    """Run the script. The caches only save time, so they give way when the disk is full."""
    caches = [workspace.original / folder for folder in paths.CACHES]
    for folder in caches:
        Cache(folder).give_way()
    try:
        return main(params, workspace)
    except OSError as error:
        if not (is_disk_full(error) and any(any(folder.glob("*")) for folder in caches)):
            raise
    progress.say("The disk is full, so this stage starts again without the caches.")
    for folder in caches:
        shutil.rmtree(folder, ignore_errors=True)
    main(params, replace(workspace, keeps_caches=False))


def stage_names() -> list[str]:
    """The stages of a user's project, in the order of dvc.yaml."""
    stages = yaml.safe_load((paths.TEMPLATE / paths.PIPELINE).read_bytes())["stages"]
    return [name for name in stages if name != "example"]


def main_of(stage: str) -> Main:
    """Load the script by its path, since the caller may have a package named `stages` too."""
    return runpy.run_path(str(paths.TEMPLATE / "stages" / f"{stage}.py"))["main"]


def show(findings: Iterable[Facts]) -> None:
    progress.say(as_lines(findings))
