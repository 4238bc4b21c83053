"""Edits to a project's params.yaml: the parameters that a release adds, and a plan's values."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from calitune.core.files import write_text
from calitune.pipeline.params import apply_overrides
from calitune.project import round_trip, template


def complete(mine: Any, kept: Mapping[str, object]) -> dict[str, object]:
    """Add each parameter that `mine` lacks, with its comment, and return the added values.

    `kept` has the values, by dotted key, that take the place of the defaults.
    """
    added = {}
    for section, defaults in template.parameters().items():
        if not isinstance(defaults, CommentedMap):
            if section not in mine:
                mine[section] = added[section] = defaults
            continue
        own = mine.setdefault(section, CommentedMap())
        for key in defaults if isinstance(own, dict) else []:  # else the schema says what is wrong
            if key not in own:
                value = added[f"{section}.{key}"] = kept.get(f"{section}.{key}", defaults[key])
                # Not at the end, since the lines above the next section hang on the last entry.
                own.insert(min(list(defaults).index(key), max(len(own) - 1, 0)), key, value)
                if not own.fa.flow_style():
                    comment = defaults.ca.items[key][2]
                    own.yaml_add_eol_comment(comment.value.strip(), key, comment.column)
    return added


def write_values(path: Path, overrides: Sequence[str]) -> None:
    """Set each `section.key=value`. Other values and all comments stay as they are."""
    values = round_trip.load(path.read_text(encoding="utf-8-sig"), path)
    write_text(path, round_trip.dump(apply_overrides(values, overrides)))
