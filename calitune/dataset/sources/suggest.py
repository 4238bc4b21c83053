"""Suggest the `data` parameters that fit a source, without decoding any image.

Where a source can be read in several ways, each is listed and none is recommended.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from calitune.core.callers import caller
from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.dataset.entries import Listing, labels_among
from calitune.dataset.facts import Options
from calitune.dataset.params import DataParams
from calitune.dataset.sources.folders import list_folders
from calitune.dataset.sources.path_matching import FileFinder
from calitune.dataset.sources.readings import CHOICES_SHOWN, candidates_in, table_choices
from calitune.dataset.sources.shards import find_shards, list_shards
from calitune.dataset.sources.table_files import MAKE_A_TABLE
from calitune.dataset.sources.tables import folders_without_rows, list_tables, with_known_export
from calitune.dataset.sources.unread import possible_label_files, unread_files
from calitune.dataset.walk import is_excluded, tables_among


def list_files(finder: FileFinder, params: DataParams) -> Listing:
    """List a folder by its shards, its tables or its class folders, and name what is not read."""
    if shards := find_shards(finder, params):
        listing = list_shards(shards, params)
        others = (id for id in finder.images if not is_excluded(id, params.exclude))
        listing.findings += folders_without_rows(others, [])
        return listing
    params = with_known_export(finder.files, params)
    if params.table:
        listing = list_tables(finder, params)
    else:
        listing = list_folders(finder.source, finder.files, params)
    listing.unused += unread_files(finder, listing, params)
    return listing


def suggest_options(source: Path, params: DataParams) -> list[str | Facts]:
    """Findings and lines of advice; none where the source and the parameters fit each other."""
    if not source.is_dir():
        return []
    finder = FileFinder(source)
    try:
        listing = list_files(finder, params)
    except CalituneError as error:
        return [*(advice_for(finder, params) or [str(error)])]
    is_doubtful = listing.unused or len({entry.label for entry in listing.entries}) < 2
    if is_doubtful and _table_options(finder, params):
        return [*advice_for(finder, params)]
    return [*listing.findings, *listing.unused, *pooling_advice(listing, params)]


def advice_for(finder: FileFinder, params: DataParams) -> list[str]:
    """What to try where a folder gives no two classes: options, and the files to convert."""
    lines = _table_options(finder, params)
    if not params.table and finder.images:
        tables = tables_among(finder.files) if lines else []
        if files := abridge(possible_label_files(finder, params, set(tables)), 3):
            lines.append(f"Labels may be in {files}, which calitune cannot read. {MAKE_A_TABLE}")
    return lines


def pooling_advice(listing: Listing, params: DataParams) -> list[str]:
    """The options that split the source anew, where its training split lacks a class."""
    trained = labels_among(entry for entry in listing.entries if entry.is_trainable)
    is_multi = "multi" in (params.task, listing.task_name)
    if not listing.pooling or trained == labels_among(listing.entries) or is_multi:
        return []
    options = dict(listing.pooling)
    if "exclude" in options:
        options["exclude"] = [*params.exclude, *(options["exclude"] or [])]
    heading = (
        "The training split lacks a class. To pool the splits and let calitune split, set these"
    )
    return _lines(heading, [options])


def _table_options(finder: FileFinder, params: DataParams) -> list[str]:
    """The options under which the source's tables are read, if they need any."""
    with suppress(CalituneError):  # which the caller has met already
        params = with_known_export(finder.files, params)
    choices = table_choices(list(candidates_in(finder, params)), params)
    if not any(choices):
        return []
    if len(choices) == 1:
        return _lines("These options seem to fit the source. Set them", choices)
    heading = "The source can be read in several ways. Choose the options, and set them"
    return _lines(heading, [each for each in choices if each][:CHOICES_SHOWN])


def _lines(heading: str, choices: Sequence[Options]) -> list[str]:
    changes = ({f"data.{key}": value for key, value in each.items()} for each in choices)
    return [f"{heading} {caller().where_to_set}:", *(f"  {caller().overrides(c)}" for c in changes)]
