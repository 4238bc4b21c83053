"""A project runs only under the calitune that it is pinned to.

It has no calitune/ folder for its stages to depend on, so two small files hold digests of that
code: one of what prepares and trains, and one of all of it. A new report then retrains nothing.
"""

from pathlib import Path
from typing import NoReturn

import yaml

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.fingerprints import source_digest
from calitune.core.startup import start_lightly
from calitune.version import VERSION

VERSION_PIN, TRAINING_PIN = paths.VERSION_PIN.as_posix(), paths.TRAINING_PIN.as_posix()


def begin_stage() -> NoReturn:
    """The scripts in a project of 0.2.0 or 0.3.0 call this first, so it must keep its place."""
    start_lightly()


def check_pin() -> None:
    """Refuse a project in the working folder that other code made. calitune's own has no pin."""
    if not is_pinned(Path()):
        return
    expected = pins()
    pinned, current = _read_pin(VERSION_PIN), expected[VERSION_PIN]
    if pinned and pinned != current:
        raise CalituneError(
            f"this project is pinned to calitune {pinned}, and {current} is installed. "
            "Run `calitune upgrade`, or install the pinned one to repeat old results."
        )
    # Every stage checks both pins, because DVC skips the very stage whose pin was left behind.
    if stale := [name for name, value in expected.items() if _read_pin(name) != value]:
        raise CalituneError(
            f"the installed calitune does not match {', '.join(stale)}, so DVC cannot tell "
            "which results are out of date. Run `calitune upgrade`."
        )


def is_pinned(folder: Path) -> bool:
    return (folder / VERSION_PIN).exists() or (folder / TRAINING_PIN).exists()


def pins() -> dict[str, str]:
    """Each pin's name and value, which are the same from a wheel, a git URL or a checkout.

    The version's is such as 0.4.0+3f9a1c07b2d45e68, since a git URL installs any commit under one
    version. params.yaml is left out, because experiments in a checkout rewrite it.
    """
    stages = yaml.safe_load((paths.TEMPLATE / paths.PIPELINE).read_bytes())["stages"]
    del stages["example"]
    training = {
        (paths.TEMPLATE if name.startswith("stages/") else paths.PACKAGE.parent) / name
        for stage in stages.values()
        if "calitune" not in stage["deps"]
        for name in stage["deps"]
        if name.startswith(("stages/", "calitune/"))
    }
    everything = [paths.PACKAGE, paths.TEMPLATE / "stages", paths.TEMPLATE / paths.PIPELINE]
    return {
        VERSION_PIN: f"{VERSION}+{source_digest(everything)}",
        TRAINING_PIN: source_digest(training),
    }


def _read_pin(name: str) -> str:
    if not Path(name).exists():
        return ""
    return " ".join(Path(name).read_text(encoding="utf-8-sig", errors="replace").split())
