"""What `prepare` found: its counts, and how they are shown."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from calitune.core.text import some
from calitune.dataset.entries import Entry
from calitune.records.dataset import SPLITS, Census

CLASSES_SHOWN = 30


def count_images(entries: Sequence[Entry], classes: Sequence[str]) -> dict[str, list[int]]:
    counts = Counter((entry.split, entry.label) for entry in entries)
    return {split: [counts[split, name] for name in classes] for split in SPLITS}


def describe(census: Census) -> str:
    """Plain text for the terminal."""
    lines = [*_count_table(census), *census.choices]
    if changes := [f"{row.id} ({row.old} to {row.new})" for row in census.relabelled]:
        lines.append(f"Relabelled {len(changes):,}: {some(changes, 5)}")
    by_reason = defaultdict(list)
    for skipped in census.skipped:
        by_reason[skipped.reason].append(skipped.id)
    lines += [f"Skipped {len(ids):,} ({why}): {some(ids, 5)}" for why, ids in by_reason.items()]
    lines += [f"{finding.code}: {finding.message}" for finding in census.findings]
    return "\n".join(lines)


def _count_table(census: Census) -> list[str]:
    # The names come last, where neither their length nor their script can shift the columns.
    def line(cells: Sequence[object], name: str) -> str:
        return "".join(f"{cell:>8}" for cell in cells) + f"  {name}"

    columns = list(census.counts.values())
    rows = list(zip(zip(*columns, strict=True), census.classes, strict=True))
    if len(rows) <= CLASSES_SHOWN:
        body = [line(*row) for row in rows]
    else:
        rows.sort(key=lambda row: -sum(row[0]))
        gap = line(["..."] * len(columns), f"{len(rows) - 20:,} classes of sizes in between")
        body = [*(line(*row) for row in rows[:10]), gap, *(line(*row) for row in rows[-10:])]
    total = line([sum(column) for column in columns], f"in all {len(rows):,} classes")
    return [line(list(census.counts), "class"), *body, total]
