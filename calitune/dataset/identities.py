"""Which image a row of answers means: the one with its id, unless that is another picture now."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from posixpath import basename

from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.tables import spreadsheet_text
from calitune.dataset.entries import Entry, Listing, by_key, tidy
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.pixels.identity import PREFIX, picture_digest
from calitune.dataset.pixels.images import threaded_map

DIGITS = 17  # of a picture's digest, in a table


def digest_in(cell: str) -> str:
    """The cell's digest, or "" if it holds none: a user's own column may have the same title."""
    return cell.lower() if re.fullmatch(f"{PREFIX}[0-9a-f]{{{DIGITS - 1}}}", cell.lower()) else ""


class Identities:
    """Looks up a listing's images by id and by picture. It reads a file only when it must."""

    def __init__(self, listing: Listing, cache: DecodedCache | None = None) -> None:
        self._listing, self._cache = listing, cache
        self._entries = listing.entries + listing.unlabelled
        self._pictures: dict[str, str] = {}

    def by_id(self, id: str) -> Entry | None:
        spellings = (id, tidy(id), tidy(id).replace("\\", "/"))
        return next(filter(None, map(self._ids.get, spellings)), None)

    def with_file_name(self, id: str) -> str | None:
        """The id of an image whose file has the same name."""
        return self._file_names.get(basename(id))

    def picture(self, entry: Entry) -> str:
        """The short digest of its picture; "" if it cannot be read, which decoding then says."""
        if entry.id not in self._pictures:
            digest = ""
            with suppress(CalituneError, OSError):
                digest = (self._cache.picture_digest if self._cache else picture_digest)(
                    entry.image
                )
            self._pictures[entry.id] = digest[:DIGITS]
        return self._pictures[entry.id]

    def of_rows(self, ids: Sequence[str], pictures: Sequence[str]) -> list[Entry | None]:
        """Each row's image. A row whose picture was renamed follows it, unless that has a row."""
        found = [self.by_id(id) for id in ids]
        pictures = list(map(digest_in, pictures))
        self._read(
            [entry for entry, picture in zip(found, pictures, strict=True) if entry and picture]
        )
        for row, (entry, picture) in enumerate(zip(found, pictures, strict=True)):
            if entry and picture and self.picture(entry) not in (picture, ""):
                found[row] = None
        taken = {entry.id for entry in found if entry}
        for row, (id, picture) in enumerate(zip(ids, pictures, strict=True)):
            if picture and not found[row]:
                free = [each for each in self._by_picture.get(picture, []) if each.id not in taken]
                named = [each for each in free if basename(each.id) == basename(id)]
                if free:
                    found[row] = entry = (named or free)[0]
                    taken.add(entry.id)
        return found

    def _read(self, entries: Sequence[Entry]) -> None:
        if unread := [entry for entry in entries if entry.id not in self._pictures]:
            list(progress.track(threaded_map(self.picture, unread), "reading", len(unread)))

    @cached_property
    def _by_picture(self) -> dict[str, list[Entry]]:
        self._read(self._entries)
        # An answer is more often for an unlabelled image than for its labelled copy.
        return by_key((self.picture(entry), entry) for entry in reversed(self._entries))

    @cached_property
    def _ids(self) -> dict[str, Entry]:
        # Our own tables put an apostrophe before text that looks like a formula.
        by_id = {tidy(text): e for e in self._entries for text in (spreadsheet_text(e.id), e.id)}
        by_id |= {entry.id: entry for entry in self._entries}
        return {a: by_id[id] for a, id in self._listing.aliases.items() if id in by_id} | by_id

    @cached_property
    def _file_names(self) -> dict[str, str]:
        return {basename(entry.id): entry.id for entry in self._entries}
