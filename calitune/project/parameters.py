"""Edits to a project's params.yaml: the parameters that a release adds, and a plan's values."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from calitune.core.files import write_text
from calitune.pipeline.params import apply_overrides
from calitune.project import template
from calitune.project.documents import Document, Remark

# Every parameter that came after 0.1.0 is in one of these two.
OLD_BEHAVIOUR = {  # where the default would change a project's results
    "data.folds": 0,
    "data.held_out": "exact",
    "data.split_by": "name",
    "data.task": "single",
    "data.window": "bits",
    "decision.unfamiliar_share": 0,
    "model.features": "last",
    "model.self_training": False,
}
HARMLESS_DEFAULTS = {
    "data.bands",
    "data.class_names",
    "data.exclude",
    "data.label_columns",
    "data.label_separator",
    "data.layout",
    "data.max_auto_size",
    "data.subgroup_columns",
    "data.unknown_labels",
    "data.unlabelled",
    "decision.min_confidence",
    "decision.rule",
    "model.revision",
}


def complete(mine: Document, known_before: Collection[str]) -> tuple[Document, dict[str, object]]:
    """`mine` with every parameter that it lacks, and the values of those.

    One that the project's release knew, and that the user left out, was at its default.
    """
    source = template.parameters()
    present = template.parameter_names(mine)
    values, remarks = dict(mine.values), dict(mine.remarks)
    added = {}
    for name in template.parameter_names(source):
        if name in present:
            continue
        section, _, key = name.rpartition(".")
        if section and not isinstance(values.setdefault(section, {}), dict):
            continue  # the schema has a better message for this
        default = (source.values[section] if section else source.values)[key]
        added[name] = default if name in known_before else OLD_BEHAVIOUR.get(name, default)
        if section:
            values[section] = {**values[section], key: added[name]}
            remarks.setdefault((section,), source.remarks[section,])
        else:
            values[key] = added[name]
        place = tuple(name.split("."))
        remarks[place] = source.remarks.get(place, Remark())
    return replace(mine, values=values, remarks=remarks), added


def write_values(path: Path, overrides: Sequence[str]) -> None:
    """Set each `section.key=value`. Other values and all comments stay as they are."""
    document = Document.parse(path.read_text(encoding="utf-8-sig"), path)
    write_text(path, replace(document, values=apply_overrides(document.values, overrides)).text())
