"""Model selection: compare runs with a baseline by validation NLL, and pick one to keep."""

from collections.abc import Collection, Mapping

import numpy as np

from calitune.core.outputs import Outputs
from calitune.core.split import digest_of
from calitune.evaluation.comparison import compare
from calitune.evaluation.stored import Comparison
from calitune.migrations import runs as migrations
from calitune.proportions import ALPHA


def why_not_comparable(new: Outputs, old: Outputs) -> str | None:
    """Why `new` cannot be compared with `old`; None if they share validation images and labels."""
    if new.task.name != old.task.name:
        return f"its task is {new.task.name}, against {old.task.name}, so its NLL is another score"
    new, old = _in_one_order(new, old)
    if digest_of(new, new.classes) == digest_of(old, old.classes):
        if new.targets.shape != old.targets.shape:  # a label that no image here has
            return f"its NLL is a mean over {len(new.classes)} labels, against {len(old.classes)}"
        return None
    new_way, old_way = (
        f"{len(each):,} images in {'folds' if 'fold' in each.rows else 'one split'}"
        for each in (new, old)
    )
    if new_way != old_way:
        return f"it was validated on {new_way}, against {old_way}"
    same_images = np.array_equal(_identities(new), _identities(old))
    return "its validation images " + ("have other labels" if same_images else "are other ones")


def against(reference: Outputs, runs: Mapping[str, Outputs]) -> dict[str, Comparison]:
    """The NLL of each comparable run against that of `reference`. All logits are calibrated.

    The runs share the error rate of one test (Bonferroni), so their intervals are wider than 95%.
    """
    comparisons = {}
    for name, run in runs.items():
        new, old = _in_one_order(run, reference)
        groups = new.groups if old.groups is None else old.groups
        comparisons[name] = compare(
            new.nll(), old.nll(), groups, higher_is_better=False, alpha=ALPHA / len(runs)
        )
    return comparisons


def comparable_with(reference: Outputs, runs: Mapping[str, Outputs]) -> dict[str, Outputs]:
    return {name: run for name, run in runs.items() if not why_not_comparable(run, reference)}


def contenders(runs: Mapping[str, Outputs]) -> dict[str, Outputs]:
    """The first run and those comparable with it; if none is, the largest comparable set."""
    largest: dict[str, Outputs] = {}
    for place, run in enumerate(runs.values()):
        alike = comparable_with(run, runs)
        if place == 0 and len(alike) > 1:
            return alike
        largest = max(largest, alike, key=len)
    return largest


def cheapest_good_run(
    runs: Mapping[str, Outputs], seconds: Mapping[str, float], ruled_out: Collection[str] = ()
) -> tuple[str, str, Comparison | None]:
    """The cheapest run that is not significantly worse than the best; the best; and their gap."""
    nll = {name: run.nll().mean() for name, run in runs.items()}
    best = min(runs, key=lambda name: (nll[name], seconds[name]))
    gaps = against(runs[best], {name: run for name, run in runs.items() if name != best})
    close = [name for name, gap in gaps.items() if gap.verdict != "worse" and name not in ruled_out]
    cheapest = min([best, *close], key=lambda name: (seconds[name], nll[name]))
    return cheapest, best, gaps.get(cheapest)


def _in_one_order(*runs: Outputs) -> list[Outputs]:
    """Each run's rows sorted by their images' digests, so that they can be paired."""
    runs = migrations.comparable(*runs)
    # Copies of one file may have different labels.
    labels = (np.array(run.task.as_text(run.targets)) for run in runs)
    pairs = zip(runs, labels, strict=True)
    return [run.take(np.lexsort([label, _identities(run)])) for run, label in pairs]


def _identities(run: Outputs) -> np.ndarray:
    return run.rows["content"].to_numpy(str)
