"""The frame around every stage's script, for `dvc repro` and `calitune.fit` alike."""

import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import yaml

from calitune.core import paths, progress
from calitune.core.errors import plain_errors
from calitune.core.facts import Facts
from calitune.core.startup import begin_process
from calitune.core.workspace import Workspace
from calitune.pipeline.early_checks import check_copy_has_unlabelled
from calitune.pipeline.params import Params, load_params
from calitune.reporting.findings import as_lines

Main = Callable[[Params, Workspace], None]


def run_stage(main: Main) -> None:
    """Run a script as a program, in the project that is the working directory.

    All of params.yaml is checked, not the stage's part alone, so the first stage to run
    reports a bad value before anything trains.
    """
    begin_process()
    with plain_errors(), progress.shown(sys.stdout):
        params, workspace = load_params(paths.PARAMS), Workspace()
        if Path(main.__code__.co_filename).stem not in ("example", "prepare"):
            check_copy_has_unlabelled(params, workspace)
        main(params, workspace)


def stage_names() -> list[str]:
    """The stages of a user's project, in the order of dvc.yaml."""
    stages = yaml.safe_load((paths.TEMPLATE / paths.PIPELINE).read_bytes())["stages"]
    return [name for name in stages if name != "example"]


def main_of(stage: str) -> Main:
    """Load the script by its path, since the caller may have a package named `stages` too."""
    return runpy.run_path(str(paths.TEMPLATE / "stages" / f"{stage}.py"))["main"]


def show(findings: Iterable[Facts]) -> None:
    progress.say(as_lines(findings))
