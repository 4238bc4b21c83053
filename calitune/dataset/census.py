"""What `prepare` found: its counts, and how they are shown."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from calitune.core.text import some
from calitune.dataset.entries import Entry
from calitune.params.data import DataParams
from calitune.records.dataset import SPLITS, Census, DatasetInfo

CLASSES_SHOWN = 30


def count_images(entries: Sequence[Entry], info: DatasetInfo) -> Census:
    """A census of the splits that `entries` have, which has nothing else to say yet."""
    counts = Counter((entry.split, label) for entry in entries for label in entry.labels)
    sizes = Counter(entry.split for entry in entries)
    splits = [split for split in SPLITS if sizes[split]]
    return Census(
        classes=info.classes,
        task_name=info.task_name,
        counts={split: [counts[split, name] for name in info.classes] for split in splits},
        images={split: sizes[split] for split in splits},
        image_size=info.preprocessing.size,
        fit=info.preprocessing.fit,
        grouped=any(entry.group for entry in entries),
        skipped=[],
        findings=[],
    )


def label_choices(entries: Sequence[Entry], info: DatasetInfo, params: DataParams) -> Iterator[str]:
    if info.task_name == "single":
        return
    auto = " (auto)" if params.task == "auto" else ""
    average = sum(len(entry.labels) for entry in entries) / len(entries)
    without = sum(not entry.labels for entry in entries)
    yield f"task: multi{auto}; {average:.1f} labels an image, and {without:,} images have none"
    if unknown := sum(len(entry.unknown) for entry in entries):
        share = unknown / (len(entries) * len(info.classes))
        yield f"unknown_labels: left_out; {unknown:,} cells ({share:.0%}) are blank or -1"
    elif params.unknown_labels != "left_out":
        yield f"unknown_labels: {params.unknown_labels}"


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
    is_multi = census.task_name == "multi"
    in_all = f"images, with {len(rows):,} labels" if is_multi else f"in all {len(rows):,} classes"
    total = line([census.size(split) for split in census.counts], in_all)
    return [line(list(census.counts), "label" if is_multi else "class"), *body, total]
