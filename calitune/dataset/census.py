"""What `prepare` found: counts, leaks between splits, and how they are shown."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from calitune.core.text import some
from calitune.dataset.entries import Entry
from calitune.records.dataset import SPLITS, Census
from calitune.records.findings import Finding

CLASSES_SHOWN = 30


def count_images(entries: Sequence[Entry], classes: Sequence[str]) -> dict[str, list[int]]:
    counts = Counter((entry.split, entry.label) for entry in entries)
    return {split: [counts[split, name] for name in classes] for split in SPLITS}


def find_leaks(entries: Sequence[Entry], digests: Mapping[str, bytes]) -> list[Finding]:
    """Copies and groups that the user's own splits tear apart, and copies that disagree."""
    copies, groups = defaultdict(list), defaultdict(set)
    for entry in entries:
        copies[digests[entry.id]].append(entry)
        if entry.group:
            groups[entry.group].add(entry.split)
    leaked = [same for same in copies.values() if len({entry.split for entry in same}) > 1]
    disputed = [same for same in copies.values() if len({entry.label for entry in same}) > 1]
    torn = [name for name, splits in groups.items() if len(splits) > 1]

    findings = []
    if leaked:
        message = f"The same picture is in two splits, which flatters the scores: {_sets(leaked)}."
        findings.append(Finding("duplicates", None, message))
    if disputed:
        message = f"The same picture has two labels, so one is wrong: {_sets(disputed)}."
        findings.append(Finding("duplicates", None, message))
    if torn:
        message = (
            f"Your splits put images of one group in two splits, which flatters the scores: "
            f"{some(torn)}. Set data.split_column to null to split by group."
        )
        findings.append(Finding("group_overlap", None, message))
    return findings


def _sets(copies: Sequence[Sequence[Entry]]) -> str:
    return some((some((entry.id for entry in same), 4, " = ") for same in copies), 20, "; ")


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
