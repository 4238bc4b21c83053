"""The frame around every stage script."""

import sys
from collections.abc import Callable
from importlib.metadata import version

from calitune.core import paths
from calitune.core.errors import CalituneError, plain_errors
from calitune.params.file import load_params


def run_stage(main: Callable[..., None]) -> None:
    """Call `main(params, *arguments)`.

    All of params.yaml is checked, not the stage's part alone, so the first stage to run
    reports a bad value before anything trains.
    """
    with plain_errors():
        check_version_pin()
        main(load_params(paths.PARAMS), *sys.argv[1:])


def check_version_pin() -> None:
    """In a project made by `calitune init`, the pin stands for the code that stages depend on."""
    if not paths.VERSION_PIN.exists():
        return
    pinned = paths.VERSION_PIN.read_text(encoding="utf-8-sig", errors="replace").strip()
    installed = version("calitune")
    if pinned != installed:
        raise CalituneError(
            f"this project is pinned to calitune {pinned}, and {installed} is installed. "
            f"Install {pinned} to repeat its results. To move the pin, write {installed} into "
            f"{paths.VERSION_PIN} and commit it: every stage then reruns."
        )
