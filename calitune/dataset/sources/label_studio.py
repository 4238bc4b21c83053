"""Label Studio's JSON exports, as a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.files import read_json
from calitune.core.tables import as_table, read_table


def read_label_table(path: Path, required: Sequence[str]) -> pd.DataFrame:
    if path.suffix.lower() != ".json":
        return read_table(path, required)
    try:
        rows = [row for task in read_json(path) for row in _rows(task)]
    except (AttributeError, KeyError, TypeError):
        raise CalituneError(f"{path} is not a list of tasks, as Label Studio exports.") from None
    return as_table(pd.DataFrame(rows, dtype=object), required, str(path))


def _rows(task: Any) -> Iterator[dict[str, object]]:
    """A row for each person's annotation, so that their disagreements come to light."""
    if "annotations" not in task:  # the form JSON-MIN
        yield {name: _choices(value) for name, value in task.items()}
        return
    annotations = [each for each in task["annotations"] if not each.get("was_cancelled")]
    for annotation in annotations or [{"result": []}]:
        results = [result for result in annotation["result"] if "choices" in result["value"]]
        yield task["data"] | {result["from_name"]: _choices(result["value"]) for result in results}


def _choices(value: Any) -> object:
    if isinstance(value, dict) and "choices" in value:
        return value["choices"][0] if len(value["choices"]) == 1 else value["choices"] or ""
    return value
