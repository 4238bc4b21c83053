"""Carry a user's edits of dvc.yaml over to a new release's: a three-way merge.

`base` is what the old release wrote, `mine` what the user made of it, `new` what this one writes.
"""

import json
from dataclasses import replace
from typing import Any

from ruamel.yaml.comments import CommentedSeq

from calitune.core.errors import CalituneError
from calitune.project.documents import END, Document, Place, Remark

ABSENT: Any = object()


def merge_pipelines(base: Document, mine: Document, new: Document) -> tuple[Document, list[str]]:
    """The result, and a warning for each edit that has no place in it."""
    merger = _Merger()
    merged = Document(merger.merge(base.values, mine.values, new.values, ()), {})
    remarks = _merge_remarks(base, mine, new, merged.places())
    return replace(merged, remarks=remarks), merger.warnings


class _Merger:
    def __init__(self) -> None:
        self.warnings: list[str] = []

    def merge(self, base: Any, mine: Any, new: Any, place: Place) -> Any:
        if mine in (base, new):
            return new
        if new == base or mine is ABSENT or place[-1:] == ("desc",):
            return mine
        is_new_stage = base is ABSENT and len(place) == 2
        if isinstance(mine, dict) and isinstance(new, dict) and not is_new_stage:
            return self.mappings(base if isinstance(base, dict) else {}, mine, new, place)
        if isinstance(mine, list) and isinstance(new, list):
            return self.lists(base if isinstance(base, list) else [], mine, new, place)
        if place[-1:] == ("cmd",) and all(isinstance(cmd, str) for cmd in (base, mine, new)):
            # The user's launcher, such as torchrun, stays in front of the new module and arguments.
            old_call, new_call = base.removeprefix("python"), new.removeprefix("python")
            if old_call in mine:
                return mine.replace(old_call, new_call)
        fix = "Rename yours" if base is ABSENT else "Take your change out"
        raise CalituneError(
            f"you and this release both wrote {'.'.join(place)} in dvc.yaml, in different ways, so "
            f"nothing was changed. {fix}, commit, and run `calitune upgrade` again."
        )

    def mappings(self, base: dict, mine: dict, new: dict, place: Place) -> dict:
        if isinstance(base.get("foreach"), list) and isinstance(new.get("foreach"), dict):
            base, mine = _item_to_key(base), _item_to_key(mine)
        merged = {}
        for key in dict.fromkeys([*new, *mine]):
            old_value, my_value, new_value = (each.get(key, ABSENT) for each in (base, mine, new))
            merged[key] = self.merge(old_value, my_value, new_value, (*place, str(key)))
        return {key: value for key, value in merged.items() if value is not ABSENT}

    def lists(self, base: list, mine: list, new: list, place: Place) -> list:
        """DVC's lists are sets of names, each with or without options."""
        old_entries, my_entries, new_entries = ({_name(e): e for e in v} for v in (base, mine, new))
        for name, entry in my_entries.items():
            is_removed = name in old_entries and name not in new_entries
            if is_removed and isinstance(entry, dict) and entry != old_entries[name]:
                options = json.dumps(entry.get(name), default=str)
                self.warnings.append(
                    f"this release removes {name} from {'.'.join(place)} in dvc.yaml, and with "
                    f"it your options, {options}. Set them again where they still apply."
                )
        my_generated = {name: entry for name, entry in my_entries.items() if name in new_entries}
        own = [entry for entry in mine if _name(entry) not in old_entries | new_entries]
        generated = self.mappings(old_entries, my_generated, new_entries, place)
        merged = CommentedSeq([*generated.values(), *own])
        # Brackets are as the release has them, unless an entry is more than a plain name.
        in_brackets = isinstance(new, CommentedSeq) and new.fa.flow_style()
        if in_brackets and all(isinstance(entry, str) and "?" not in entry for entry in merged):
            merged.fa.set_flow_style()
        return merged


def _item_to_key(value: Any) -> Any:
    """What DVC calls ${item} in a stage for each of a list, it calls ${key} for a mapping."""
    if isinstance(value, dict):
        return {_item_to_key(key): _item_to_key(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_item_to_key(entry) for entry in value]
    return value.replace("${item}", "${key}") if isinstance(value, str) else value


def _name(entry: Any) -> str:
    return str(next(iter(entry), "") if isinstance(entry, dict) else entry)


def _merge_remarks(
    base: Document, mine: Document, new: Document, places: set[Place]
) -> dict[Place, Remark]:
    """The new release's comments, and every comment that the user wrote."""
    releases = (*base.remarks.values(), *new.remarks.values())
    generated = {comment for remark in releases for comment in remark.comments()}
    remarks = dict(new.remarks)
    for place, remark in mine.remarks.items():
        if remark == base.remarks.get(place):
            continue
        above = tuple(line for line in remark.above if line not in generated)
        own = replace(
            remark, above=above, beside="" if remark.beside in generated else remark.beside
        )
        home = place
        while home != END and home not in places:  # its entry is gone, so its parent takes it
            home = home[:-1]
        if home not in remarks and home == place:
            remarks[home] = own
            continue
        there = remarks.get(home, Remark())
        if home == place and own.beside:
            there = replace(there, beside=own.beside, column=own.column)
            own = replace(own, beside="")
        remarks[home] = replace(there, above=there.above + own.comments())
    return remarks
