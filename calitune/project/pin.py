"""A project runs only under the calitune that wrote its scripts.

Its stages depend on the pin in place of the package's files, so a new pin reruns them.
"""

import json
from pathlib import Path

from calitune.core import paths
from calitune.core.errors import CalituneError, plain_errors, shorten_interrupts
from calitune.core.startup import begin_process
from calitune.project import installed

GENERATED = Path("stages/generated.json")


def begin_stage() -> None:
    """Every project's stages/__init__.py calls this first, so no release may move or rename it."""
    begin_process()
    shorten_interrupts()
    with plain_errors():
        check_pin()
    from calitune.pipeline.stage import exit_if_nothing_to_compute  # once the pin allows it

    exit_if_nothing_to_compute()


def check_pin() -> None:
    """Refuse a project in the working folder that other code made. calitune's own has no pin."""
    if not paths.VERSION_PIN.exists() and not GENERATED.exists():
        return
    pinned, current = _pinned(), installed.identity()
    if pinned and pinned != current:
        raise CalituneError(
            f"this project is pinned to calitune {pinned}, and {current} is installed. "
            "Run `calitune upgrade`, or install the pinned one to repeat old results."
        )
    # A pin can be moved by hand, which leaves the scripts importing what no longer exists.
    if not pinned or _author() != current:
        raise CalituneError(
            f"this project's files were not written by calitune {current}, which is installed. "
            "Run `calitune upgrade`."
        )


def _pinned() -> str:
    if not paths.VERSION_PIN.exists():
        return ""
    return " ".join(paths.VERSION_PIN.read_text(encoding="utf-8-sig", errors="replace").split())


def _author() -> str | None:
    try:
        return json.loads(GENERATED.read_bytes())["calitune"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
