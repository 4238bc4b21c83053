"""A DataFrame as a source. Its rows name files, or hold the images themselves."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.tables import as_table, column, require, title_of
from calitune.dataset.entries import Listing
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.formats import Source, is_one_image, take_image
from calitune.dataset.sources.tables import NAME_THE_COLUMNS, Reference, list_rows, required_columns
from calitune.dataset.walk import id_of
from calitune.migrations.answers import short_paths

NAME = "the DataFrame"
DIGEST_LENGTH = 16  # hexadecimal digits in the id of an image in memory


def list_frame(frame: pd.DataFrame, params: DataParams, name: str = NAME) -> Listing:
    """List the rows. An id depends on its own row alone, so added rows move no other image.

    A frame that was read from files has their `name`, and an index that locates each row in them.
    """
    frame = frame.rename(columns=lambda title: str(title).strip())
    holders = [title for title, cells in frame.items() if any(map(_is_image, cells))]
    without_images = frame.copy(deep=False)
    without_images[holders] = ""
    table = as_table(without_images, [], name)
    if name != NAME:
        table.index = frame.index
    choices = []
    if len(holders) == 1 and params.path_column == "path" and not title_of(table, "path"):
        params = params.model_copy(update={"path_column": holders[0]})
        choices.append(f"The images are in the column {holders[0]!r}.")
    try:
        require(name, required_columns(params), list(table.columns))
    except CalituneError as error:
        raise CalituneError(f"{error} {NAME_THE_COLUMNS}") from None

    title = title_of(table, params.path_column)
    cells = frame[title] if title in holders else column(table, params.path_column)
    references, images = _take_images(cells, _absolute(params.source))
    listing = list_rows(table, references, images, params)
    listing.choices += choices
    files = {id: image for id, image in images.items() if isinstance(image, Path)}
    short = short_paths(files, _absolute(params.source))
    listing.aliases = {id_of(path.as_posix()): id for path, id in short.items()}
    return listing


def _is_image(cell: object) -> bool:
    """Whether the cell holds an image itself, not its path or a vector of labels."""
    is_vector = isinstance(cell, np.ndarray) and cell.ndim < 2
    return is_one_image(cell) and not is_vector and not isinstance(cell, str | os.PathLike)


def _take_images(
    cells: Iterable[object], source: Path
) -> tuple[list[Reference], dict[str, Source]]:
    references, images = [], {}
    copies: Counter[str] = Counter()
    for cell in cells:
        name = ""
        if isinstance(cell, Mapping):  # Hugging Face's, in which either may be None
            name, cell = cell.get("path") or "", cell.get("bytes") or cell.get("path")
        if _is_image(cell):
            image = take_image(cell)
            id = f"{name}#{_digest(image)}"
            copies[id] += 1
            name = id = id if copies[id] == 1 else f"{id}-{copies[id]}"
        else:
            name = os.fspath(cell) if isinstance(cell, str | os.PathLike) else ""
            # Path.is_file would raise for a name that is too long.
            id = _id_of_file(name, source) if os.path.isfile(name) else ""  # noqa: PTH113
            image = _absolute(name)
        references.append(Reference(name, [id] if id else []))
        if id:
            images[id] = image
    return references, images


def _digest(image: Source) -> str:
    if isinstance(image, CalituneError):  # decoding names it
        return "unreadable"
    content = image if isinstance(image, bytes) else np.asarray(image).tobytes()
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def _id_of_file(name: str, source: Path) -> str:
    """Its path below data.source if it lies there, and else its path as the row gives it."""
    is_below = _absolute(name).is_relative_to(source)
    path = _absolute(name).relative_to(source) if is_below else Path(name)
    return id_of(path.as_posix())


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100, since `resolve` would follow links
