"""A project runs only under the calitune that wrote its scripts.

It has no calitune/ folder for its stages to depend on, so small files stand for that code:
pins/core holds a digest of calitune/core, and calitune-version.txt a digest of all of it.
"""

import hashlib
import json
from pathlib import Path

import yaml

from calitune.core import paths
from calitune.core.errors import CalituneError, plain_errors, shorten_interrupts
from calitune.core.startup import begin_process
from calitune.version import VERSION

PACKAGE = Path(__file__).parents[1]
_PACKED_TEMPLATE = PACKAGE / "template"
# A wheel carries the template inside the package; in a checkout it is the checkout.
TEMPLATE = _PACKED_TEMPLATE if _PACKED_TEMPLATE.is_dir() else PACKAGE.parent

PIPELINE = "dvc.yaml"
GENERATED = "stages/generated.json"
VERSION_PIN = paths.VERSION_PIN.as_posix()
_LEFT_BY_TOOLS = {"__pycache__", "thumbs.db", "desktop.ini"}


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
    if not is_pinned(Path()):
        return
    expected = pins()
    pinned, current = _read_pin(VERSION_PIN), expected[VERSION_PIN]
    if pinned and pinned != current:
        raise CalituneError(
            f"this project is pinned to calitune {pinned}, and {current} is installed. "
            "Run `calitune upgrade`, or install the pinned one to repeat old results."
        )
    # A pin can be moved by hand, which leaves the scripts importing what no longer exists.
    if _author() != current:
        raise CalituneError(
            f"this project's files were not written by calitune {current}, which is installed. "
            "Run `calitune upgrade`."
        )
    # Every stage checks every pin, because DVC skips the very stage whose pin was left behind.
    if stale := [name for name, value in expected.items() if _read_pin(name) != value]:
        raise CalituneError(
            f"the installed calitune does not match {', '.join(stale)}, so DVC cannot tell "
            "which results are out of date. Run `calitune upgrade`."
        )


def is_pinned(folder: Path) -> bool:
    return (folder / VERSION_PIN).exists() or (folder / GENERATED).exists()


def pin_of(dependency: str) -> str:
    """What a project's stage depends on where ours depends on `dependency`."""
    if dependency in ("calitune", "calitune/version.py"):
        return VERSION_PIN
    if dependency.startswith("calitune/"):
        return "pins/" + dependency.removeprefix("calitune/").replace("/", ".")
    return dependency


def pins() -> dict[str, str]:
    """Each pin's name and value: the same from a wheel, a git URL or a checkout."""
    stages = yaml.safe_load((TEMPLATE / PIPELINE).read_bytes())["stages"].values()
    dependencies = {name for stage in stages for name in stage.get("do", stage)["deps"]}
    code = sorted(name for name in dependencies if pin_of(name) not in (name, VERSION_PIN))
    folders = {pin_of(name): _digest_of(_sources(PACKAGE.parent / name)) for name in code}
    return {VERSION_PIN: identity(), **folders}


def identity() -> str:
    """Such as 0.3.0+3f9a1c07b2d45e68, since a git URL installs any commit under one version.

    params.yaml is left out, because experiments in a checkout rewrite it.
    """
    template = (TEMPLATE / PIPELINE, *TEMPLATE.glob("stages/[!.]*.py"))
    files = _sources(PACKAGE) | {f"template/{path.name}": path for path in template}
    return f"{VERSION}+{_digest_of(files)}"


def digest(content: bytes) -> str:
    """The same whichever line ends git has checked the file out with."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _digest_of(files: dict[str, Path]) -> str:
    listing = "".join(f"{name} {digest(files[name].read_bytes())}\n" for name in sorted(files))
    return digest(listing.encode())


def _sources(code: Path) -> dict[str, Path]:
    """The files of one of the package's folders, or that one file, by their names in it."""
    files = {path.relative_to(PACKAGE): path for path in (code, *code.rglob("*")) if path.is_file()}
    return {name.as_posix(): path for name, path in files.items() if _is_source(name)}


def _is_source(name: Path) -> bool:
    left_by_tools = any(part[0] == "." or part.lower() in _LEFT_BY_TOOLS for part in name.parts)
    is_backup = name.name.endswith("~")
    return not (left_by_tools or is_backup or name.parts[0] == _PACKED_TEMPLATE.name)


def _read_pin(name: str) -> str:
    if not Path(name).exists():
        return ""
    return " ".join(Path(name).read_text(encoding="utf-8-sig", errors="replace").split())


def _author() -> str | None:
    try:
        return json.loads(Path(GENERATED).read_bytes())["calitune"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
