"""What `calitune compare` finds: each run beside the baseline, and the run to keep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from calitune.evaluation import ranking
from calitune.evaluation.ranking import Verdict
from calitune.evaluation.stored import Comparison, Interval, ShippedFigures
from calitune.migrations.runs import comparable
from calitune.network.params import NEEDS_BATCHNORM
from calitune.project.revisions import RegimeScores, StoredRun, command_to_apply, read_runs


@dataclass(frozen=True)
class Standing:
    """One object of `calitune compare --json`."""

    name: str
    nll: float | None
    verdict: Verdict | None  # None for the baseline
    reason: str | None  # why it is not comparable, or why its parameters changed nothing
    images: int | None  # that it and the baseline have both validated
    added: int | None  # labelled images, in any split, that the baseline does not have
    removed: int | None
    difference: float | None  # its NLL less the baseline's, on the `images`
    interval: Interval | None
    params: dict[str, object]  # those that differ between the runs, with what `auto` became
    stale: bool  # its params.yaml was edited after it ran
    ships: str | None
    faults: list[str]  # the codes of findings by which its fine-tune failed, on validation
    seconds: float | None
    val: ShippedFigures
    finetune: RegimeScores | None  # on validation, whether or not it ships
    test: ShippedFigures
    held_out_digest: str | None
    model: str | None  # the bundle's id
    recommended: bool
    command: str | None = None  # that applies it, if it is recommended and not in the workspace


def compare_runs(folder: Path, names: Sequence[str]) -> list[Standing]:
    """The baseline comes first."""
    runs = read_runs(folder, names)
    return [
        replace(each, command=command_to_apply(folder, run)) if each.recommended else each
        for each, run in zip(standings_of(runs), runs, strict=True)
    ]


def standings_of(runs: Sequence[StoredRun]) -> list[Standing]:
    """Each run against the first."""
    baseline, tested = runs[0], sum(run.val is not None for run in runs[1:])
    judged = {run.revision.name: _judge(run, baseline, tested) for run in runs[1:]}
    verdicts = {name: verdict for name, (verdict, *_) in judged.items()}
    best = _best(runs, verdicts)
    differing = dict.fromkeys(
        key
        for run in runs
        for key, value in run.used.items()
        if _differs(key, value, run, baseline)
    )
    standings = []
    for run in runs:
        name, summary = run.revision.name, run.summary
        verdict, comparison, images = judged.get(name, (None, None, None))
        val = summary.shipped["val"] if summary else ShippedFigures()
        added, removed = _changed_images(run, baseline)
        standing = Standing(
            name=name,
            nll=val.nll_after,
            verdict=verdict,
            reason=_reason(run, baseline, verdict),
            images=images or (len(run.val) if run is baseline and run.val is not None else None),
            added=added,
            removed=removed,
            difference=comparison.difference if comparison else None,
            interval=comparison.interval if comparison else None,
            params={key: run.used[key] for key in differing if key in run.used},
            stale=run.is_stale,
            ships=summary.bundled if summary else None,
            faults=run.training.faults,
            seconds=sum(run.seconds.values()) if run.seconds else None,
            val=val,
            finetune=summary.finetune.val if summary and summary.finetune else None,
            test=summary.shipped["test"] if summary else ShippedFigures(),
            held_out_digest=summary.held_out.digest if summary else None,
            model=summary.model if summary else None,
            recommended=run is best,
        )
        standings.append(standing)
    return standings


def _differs(key: str, value: object, run: StoredRun, baseline: StoredRun) -> bool:
    """Whether it was set otherwise, or is an `auto` that both runs resolved, and differently."""
    if run.params.get(key) != baseline.params.get(key):
        return True
    return "auto" not in (value, baseline.used.get(key)) and value != baseline.used.get(key)


def _shared(runs: Sequence[StoredRun]) -> list[pd.DataFrame] | None:
    tables = [run.val for run in runs if run.val is not None]
    if len(tables) < len(runs) or len({run.scored_as for run in runs}) > 1:
        return None
    return ranking.shared(comparable(*tables))


def _judge(
    run: StoredRun, baseline: StoredRun, tested: int
) -> tuple[Verdict, Comparison | None, int | None]:
    """The verdict, the difference in NLL, and the number of images behind them."""
    if not (tables := _shared([run, baseline])):
        return "not comparable", None, None
    new, old = tables
    return *ranking.judge(new, old, tested), len(new)


def _best(runs: Sequence[StoredRun], verdicts: dict[str, Verdict]) -> StoredRun | None:
    """The sound run with the lowest NLL on the images that all share, unless the baseline's is
    lower still. Training time does not count, since every run is already paid for.
    """
    baseline, left_out = runs[0], ("worse", "a trade-off")
    runs = [r for r in runs if r.val is not None and verdicts.get(r.revision.name) not in left_out]
    alike = [run for run in runs if _shared([run, baseline])]
    if len(alike) < 2 and "worse" not in verdicts.values():
        # The baseline stands alone, so the others are ranked among themselves.
        alike = max(([r for r in runs if _shared([r, run])] for run in runs), key=len, default=[])
        if len(alike) < 2:
            return None
    if not (tables := _shared(alike)):
        return None

    def rank(run: StoredRun, table: pd.DataFrame) -> tuple[bool, bool, float, bool]:
        is_better = verdicts.get(run.revision.name) == "better"
        # A lead that may be chance is no reason to give up labelled images.
        has_fewer = any(run.pictures and run.pictures < (each.pictures or set()) for each in alike)
        nll = round(table["nll"].mean(), 5)
        return table["referred"].all(), has_fewer and not is_better, nll, not is_better

    ranks = list(map(rank, alike, tables))
    sound = [place for place, run in enumerate(alike) if not run.training.faults]
    best = min(sound, key=ranks.__getitem__, default=None)
    if best is None or (alike[0] is baseline and ranks[0] < ranks[best]):
        return None
    return alike[best]


def _changed_images(run: StoredRun, baseline: StoredRun) -> tuple[int | None, int | None]:
    if run.pictures is None or baseline.pictures is None:
        return None, None
    return len(run.pictures - baseline.pictures), len(baseline.pictures - run.pictures)


def _reason(run: StoredRun, baseline: StoredRun, verdict: Verdict | None) -> str | None:
    if run.val is None:
        return run.problem
    if baseline.val is None:
        return "the baseline has no validation results"
    if run.scored_as != baseline.scored_as:
        return (
            f"its NLL is another score: the task is {run.scored_as}, against {baseline.scored_as}"
        )
    if verdict == "not comparable":
        return "it shares too few validation images and labels with the baseline"
    changed = [key for key, value in run.params.items() if value != baseline.params.get(key)]
    if verdict != "the same" or not any(key.startswith("finetune.") for key in changed):
        return None
    if "finetune.bn_policy" in changed and not run.training.has_batchnorm:
        return f"bn_policy changed nothing. {NEEDS_BATCHNORM}".removesuffix(".")
    if run.summary and run.summary.bundled == "probe":
        return "the probe ships, which no setting of the fine-tune changes"
    return "these settings come to those of the baseline, or are not used beside the others"
