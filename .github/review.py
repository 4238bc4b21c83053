"""Print, as Markdown, how the workspace differs from a revision: python .github/review.py main

It needs only git, DVC and PyYAML, and runs no stage.
"""

import csv
import io
import json
import random
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

LOCK = Path("dvc.lock")
IMAGES = Path("metrics/images.csv")
DETAILS = Path("metrics/details.json")
FEWEST, RESAMPLES = 10, 1000
SUMMARY = str(Path("metrics/summary.json"))
ABSENT = ("deleted", "not in cache")  # as every cached output is, in a fresh clone


def output(*command: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        sys.exit(f"error: `{' '.join(command)}` failed.")
    return done.stdout.strip()


def as_text(value: object) -> str:
    """Names and values come from the pull request. In a code span, none is a link or a mention."""
    text = " ".join((value if isinstance(value, str) else json.dumps(value)).split())
    if re.fullmatch(r"[A-Za-z ]+|-?[0-9.]+(e-?[0-9]+)?|", text):
        return text
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {text} {fence}" if longest_run else f"`{text}`"


def text_of(path: Path, revision: str | None) -> str:
    """A file in a revision, or in the workspace; empty if it is not there."""
    if revision is None:
        return path.read_text(encoding="utf-8") if path.exists() else ""
    exists = output("git", "ls-tree", revision, "--", path.as_posix())
    return output("git", "show", f"{revision}:./{path.as_posix()}") if exists else ""


def locked_stages(revision: str | None = None) -> dict[str, Any]:
    text = text_of(LOCK, revision)
    return yaml.safe_load(text)["stages"] if text else {}


def lacks_added_files(folder: str) -> bool:
    """Whether files that git does not keep are absent from it, as weights are in a fresh clone."""
    if folder == "data/unlabelled" and [p.name for p in Path(folder).iterdir()] == ["README.md"]:
        return True  # whose count of the images is what git shows of them
    pointers = Path(folder).rglob("*.dvc")
    return any(not pointer.with_suffix("").exists() for pointer in pointers)


def changed_without_a_run(stage: str, folder: str, base: str) -> bool:
    """For a folder that cannot be hashed here: git shows a change in it, and dvc.lock none."""

    def recorded(stages: dict[str, Any]) -> list[str]:
        dependencies = stages.get(stage, {}).get("deps", [])
        return [entry.get("md5") for entry in dependencies if entry["path"] == folder]

    changed = bool(output("git", "diff", "--name-only", base, "--", folder))
    return changed and recorded(locked_stages()) == recorded(locked_stages(base))


def changed_since_run(base: str) -> Iterator[tuple[str, str]]:
    """Each stage with something that differs from dvc.lock, not counting files that are absent.

    `dvc repro --dry --allow-missing` would stop at the first stale stage that lacks an input.
    """
    for stage, entries in json.loads(output("dvc", "status", "--json")).items():
        for entry in entries:
            if isinstance(entry, str):  # such as "changed command"
                yield stage, entry
                continue
            for states in entry.values():
                for path, state in states.items():
                    if isinstance(state, dict):  # a file of parameters, key by key
                        yield from ((stage, key) for key in state)
                    elif state == "modified" and lacks_added_files(path):
                        if changed_without_a_run(stage, path, base):
                            yield stage, path
                    elif state not in ABSENT:
                        yield stage, path


def left_behind() -> Iterator[tuple[str, str]]:
    """Each stage with an input that was rebuilt after it ran, which only dvc.lock can show."""
    stages = locked_stages()
    built = {out["path"]: out.get("md5") for s in stages.values() for out in s.get("outs", [])}
    for name, stage in stages.items():
        for dependency in stage.get("deps", []):
            path = dependency["path"]
            if path in built and built[path] != dependency.get("md5"):
                yield name, path


def staleness(base: str) -> str:
    causes: dict[str, set[str]] = {}
    for stage, cause in (*changed_since_run(base), *left_behind()):
        causes.setdefault(stage, set()).add(cause)
    if not causes:
        return "The committed metrics are up to date."
    lines = [
        f"- {as_text(stage)}: {', '.join(map(as_text, sorted(what)))}"
        for stage, what in causes.items()
    ]
    return (
        "**The committed metrics are stale.** These changed after their stage last ran:\n\n"
        + "\n".join(lines)
        + "\n\nRun `dvc repro`, then commit `dvc.lock` and `metrics/`."
    )


def diff(kind: str, base: str) -> dict[str, Any]:
    """Each changed value's `old` and `new`, by file and name."""
    return json.loads(output("dvc", kind, "diff", "--json", base))


def other_images(metrics: dict[str, Any]) -> str:
    """A paragraph, unless both sides were judged on the same held-out images and labels."""
    summary = metrics.get(SUMMARY, {})
    digest = summary.get("held_out.digest")
    has_both_sides = any(None not in (each["old"], each["new"]) for each in summary.values())
    if digest is None or not has_both_sides:
        return ""
    if len({str(digest[side]).partition("-")[0] for side in ("old", "new")}) > 1:
        return (
            "One side does not record its held-out images as this release of calitune does. "
            "The two sides may have been judged on different images.\n\n"
        )
    count = summary.get("held_out.images")
    sizes = f" ({as_text(count['old'])} before, {as_text(count['new'])} after)" if count else ""
    return (
        f"**The two sides were judged on different held-out images or labels{sizes}.** "
        "A change in a `test` figure may come from that, and not from the model.\n\n"
    )


def other_validation(*sides: list[dict[str, str]]) -> str:
    old, new = ({(row["picture"], row["label"]) for row in side if row["nll"]} for side in sides)
    said = "Each side's `val` figures are on its own validation images, which differ.\n\n"
    return said if old and new and old != new else ""


def images_of(text: str) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(text.lstrip("\ufeff"))))


def interval_of(differences: dict[str, list[float]]) -> tuple[float, float]:
    """A 95% interval of the mean, as `calitune compare` finds it. `differences` are by group.

    It is the Bayesian bootstrap of the groups, with one more group that is as bad as any.
    """
    units = [(sum(each), len(each)) for each in differences.values()]
    totals, size = [total for total, _ in units], sum(n for _, n in units) / len(units)
    typical = sum(total**2 for total in totals) / (sum(map(abs, totals)) or 1)
    extremes = min(*totals, -typical), max(*totals, typical)
    draw, ends = random.Random(0).expovariate, []
    for _ in range(RESAMPLES):
        weights, unseen = [draw(1) for _ in units], draw(1)
        total, rows = (
            sum(w * unit[i] for w, unit in zip(weights, units, strict=True)) for i in (0, 1)
        )
        ends.append([(total + unseen * end) / (rows + unseen * size) for end in extremes])
    lows, highs = map(sorted, zip(*ends, strict=True))
    return lows[RESAMPLES // 40 - 1], highs[-RESAMPLES // 40]


def verdict(old: list[dict[str, str]], new: list[dict[str, str]]) -> str:
    """Whether the new model is better, on the images that both sides validated under one label."""
    if not old or not new:
        return f"**No verdict:** one side has no `{IMAGES}`, which `dvc repro` writes since 0.4.0."
    before, after = (
        {(r["picture"], r["label"]): r for r in side if r["nll"]} for side in (old, new)
    )
    pairs = [(before[key], after[key]) for key in sorted(before.keys() & after.keys())]
    had, has = ({row["picture"] for row in side} for side in (old, new))
    changes = f"{len(has - had):,} labelled images were added, and {len(had - has):,} removed."
    if len(pairs) < FEWEST:
        return f"**No verdict:** the two sides share {len(pairs)} validation images. {changes}"

    def means(name: str) -> list[float]:
        cells = (
            [float(row[name]) if name != "missed" else bool(row[name]) for row in side]
            for side in zip(*pairs, strict=True)
        )
        return [sum(side) / len(pairs) for side in cells]

    side = min((0, 1), key=lambda side: len({pair[side]["group"] for pair in pairs}))
    differences = defaultdict(list)
    for pair in pairs:
        differences[pair[side]["group"]].append(float(pair[1]["nll"]) - float(pair[0]["nll"]))
    low, high = interval_of(differences)
    answer = "The validation images cannot tell whether the new model is better."
    if low > 0 or high < 0:
        answer = f"The new model is {'better' if high < 0 else 'worse'}."
    elif low == high:
        answer = "The model is the same."
    moves = {
        name: " to ".join(format(mean, ".4f" if name == "nll" else ".1%") for mean in means(name))
        for name in ("nll", "right", "referred", "missed")
    }
    return (
        f"**{answer}** On the {len(pairs):,} images that both sides validated, NLL went from "
        f"{moves['nll']}, and lower is better; the change is probably from {low:+.4f} to "
        f"{high:+.4f}. Accuracy went from {moves['right']}, referrals from {moves['referred']}, "
        f"and wrong decisions from {moves['missed']}. {changes}"
    )


def scored_as(revision: str | None) -> int:
    """The number of labels that a multi-label NLL is the mean of; 0 for a single-label task."""
    details = json.loads(text_of(DETAILS, revision) or "{}")
    return len(details["classes"]) if details.get("task_name") == "multi" else 0


def what_ships(metrics: dict[str, Any]) -> str:
    if not (change := metrics.get(SUMMARY, {}).get("bundled")) or None in change.values():
        return ""
    return f" What ships changed from the {as_text(change['old'])} to the {as_text(change['new'])}."


def table(differences: dict[str, Any]) -> str:
    """Built here, because DVC's own --md table lets a | in a value start a new column."""
    rows = []
    for file, changes in differences.items():
        for name, change in sorted(changes.items(), key=shipped_first):
            step = round(change["diff"], 6) if "diff" in change else ""
            cells = [file, name, change["old"], change["new"], step]
            rows.append("| " + " | ".join(as_text(c).replace("|", "\\|") for c in cells) + " |")
    heading = ["| File | Name | Before | After | Change |", "|---|---|---|---|---|"]
    return "\n".join([*heading, *rows]) if rows else "No change."


def shipped_first(change: tuple[str, Any]) -> tuple[bool, bool, str]:
    name = change[0]
    return not name.startswith("shipped.val."), not name.startswith("shipped."), name


def main(revision: str = "main") -> None:
    base = output("git", "rev-parse", "--short", "--verify", revision)
    metrics = diff("metrics", base)
    sides = [images_of(text_of(IMAGES, side)) for side in (base, None)]
    answer = verdict(*sides)
    if all(sides) and scored_as(base) != scored_as(None):
        answer = "**No verdict:** the task or its number of labels changed, and so NLL's meaning."
    print(f"{answer}{what_ships(metrics)}\n\n{staleness(base)}")
    print(f"\n### Metrics\n\n{other_images(metrics)}{other_validation(*sides)}{table(metrics)}")
    print(f"\n### Parameters\n\n{table(diff('params', base))}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
