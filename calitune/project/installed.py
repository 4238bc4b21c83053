"""The installed calitune: where its template is, and a name for exactly this code."""

import hashlib
from pathlib import Path

from calitune.version import VERSION

PACKAGE = Path(__file__).parents[1]
_PACKED_TEMPLATE = PACKAGE / "template"
# A wheel carries the template inside the package; in a checkout it is the checkout.
TEMPLATE = _PACKED_TEMPLATE if _PACKED_TEMPLATE.is_dir() else PACKAGE.parent


def digest(content: bytes) -> str:
    """The same whichever line ends git has checked the file out with."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def identity() -> str:
    """Such as 0.2.0+3f9a1c07b2d45e68: the same from a wheel, a git URL or a checkout.

    A version alone is not enough, since a git URL installs any commit under the same number.
    params.yaml is left out, because experiments in a checkout rewrite it.
    """
    package = {path.relative_to(PACKAGE): path for path in PACKAGE.rglob("*") if path.is_file()}
    files = {name.as_posix(): path for name, path in package.items() if _is_source(name)}
    for path in (TEMPLATE / "dvc.yaml", *TEMPLATE.glob("stages/[!.]*.py")):
        files[f"template/{path.name}"] = path
    listing = "".join(f"{name} {digest(files[name].read_bytes())}\n" for name in sorted(files))
    return f"{VERSION}+{digest(listing.encode())}"


def _is_source(name: Path) -> bool:
    left_by_tools = "__pycache__" in name.parts or name.name[0] == "." or name.name[-1] == "~"
    return not left_by_tools and name.parts[0] != _PACKED_TEMPLATE.name
