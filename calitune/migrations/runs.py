"""The metrics and logits that earlier releases committed, as `calitune compare` reads today's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def summary(values: Any, stored: Any) -> Any:
    """Before 0.3.0, summary.json had no `shipped`. `stored` is details.json."""
    if "shipped" in values:
        return values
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
    """0.1.0 numbered its groups, and stored no names. Before 0.3.0 there were no digests."""
    arrays = {"contents": np.full(len(arrays["ids"]), ""), **arrays}
    if "group_names" in arrays or "groups" not in arrays:
        return arrays
    return {**arrays, "group_names": np.char.zfill(arrays["groups"].astype(str), 9)}


def comparable(*runs: pd.DataFrame) -> tuple[pd.DataFrame, ...]:
    """Pair runs by ids where their digests differ in kind: 0.3.0 hashed files, and 0.2.0 none."""
    kinds = {
        run["picture"].iloc[0][:1] if run["picture"].iloc[0][:1] in ("p", "") else "file"
        for run in runs
    }
    if (len(kinds) == 1 and kinds != {""}) or not all("id" in run for run in runs):
        return runs
    return tuple(run.assign(picture=run["id"]) for run in runs)
