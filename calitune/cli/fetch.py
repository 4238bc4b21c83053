"""`calitune fetch`: a public data set as class folders."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from calitune.core.errors import CalituneError
from calitune.core.files import atomic


class PublicSet(StrEnum):
    digits = "digits"
    cifar10 = "cifar10"
    eurosat = "eurosat"


def fetch(
    name: Annotated[PublicSet, typer.Argument(help="The data set.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a public data set as class folders."""
    from calitune.dataset import public

    writers = {
        PublicSet.digits: public.write_digits,
        PublicSet.cifar10: public.write_cifar10,
        PublicSet.eurosat: public.write_eurosat,
    }
    target = folder.resolve()
    _check_free(target)
    with atomic(target) as scratch:
        writers[name](scratch)
        _check_free(target)  # a download takes long enough for files to arrive there
    print(f"Wrote {name} to {folder}. Set data.source to that folder to train on it.")


def _check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CalituneError(f"{folder} is not empty, and fetch overwrites nothing. Name another.")
    if folder == Path.cwd():
        raise CalituneError("fetch cannot replace the folder that it runs in. Name a new one.")
