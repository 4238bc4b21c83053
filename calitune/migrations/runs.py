"""The metrics and logits that earlier releases committed, as `calitune compare` reads today's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calitune.core.outputs import Outputs


def summary(values: Any, details: Callable[[], Any]) -> Any:
    """Before 0.3.0, summary.json had no `shipped`. `details()` reads details.json."""
    if "shipped" in values:
        return values
    stored = details()
    regimes = stored["regimes"]
    # 0.1.0 did not record its choice, which was the lower validation NLL.
    bundled = stored.get("bundled") or min(regimes, key=lambda r: regimes[r]["val"]["nll_after"])
    rule = regimes[bundled]["targets"].get("rule", "most_probable")
    is_most_probable = rule == "most_probable" and stored.get("task_name", "single") == "single"
    shipped = {
        split: {
            "nll_after": regimes[bundled][split]["nll_after"],
            "accuracy": regimes[bundled][split]["accuracy"] if is_most_probable else None,
        }
        for split in ("val", "test")
    }
    if held_out := stored.get("shipped"):  # since 0.2.0
        keys = {
            "accuracy": "accuracy",
            "referred": "referred",
            "accuracy_decided": "decided_accuracy",
        }
        shipped["test"] |= {key: held_out[name]["value"] for key, name in keys.items()}
    return values | {"bundled": bundled, "shipped": shipped}


def logits(arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """0.1.0 numbered its groups, and stored no names."""
    if "group_names" in arrays or "groups" not in arrays:
        return arrays
    return {**arrays, "group_names": np.char.zfill(arrays["groups"].astype(str), 9)}


def comparable(*runs: Outputs) -> tuple[Outputs, ...]:
    """Pair runs by ids where their digests differ in kind: 0.3.0 hashed files, and 0.2.0 none."""
    kinds = {run.rows["content"].iloc[0].startswith("p") for run in runs if "content" in run.rows}
    if len(kinds) == 1 and all("content" in run.rows for run in runs):
        return runs
    return tuple(replace(run, rows=run.rows.assign(content=run.ids)) for run in runs)
