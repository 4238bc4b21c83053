"""What `calitune compare` finds: each run beside the baseline, and the run to keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from calitune.evaluation import ranking
from calitune.evaluation.stored import Comparison, Interval, ShippedFigures
from calitune.project.revisions import StoredRun, command_to_apply, read_runs

Verdict = Literal["better", "worse", "cannot tell", "not comparable"]

PROBE_WORK = (
    *("model.backbone", "model.features", "model.self_training"),
    *("data.image_size", "data.max_auto_size", "data.folds"),
)


@dataclass(frozen=True)
class Standing:
    """One object of `calitune compare --json`."""

    name: str
    nll: float | None
    verdict: Verdict | None  # None for the baseline
    reason: str | None  # why it is not comparable
    difference: float | None  # its NLL less the baseline's
    interval: Interval | None
    params: dict[str, object]  # those that differ between the runs
    stale: bool  # its params.yaml was edited after it ran
    ships: str | None
    seconds: float | None
    val: ShippedFigures
    test: ShippedFigures
    held_out_digest: str | None
    recommended: bool
    command: str | None  # that applies it, if it is recommended and not in the workspace


@dataclass(frozen=True)
class Standings:
    runs: list[Standing]  # the baseline first
    best: str | None  # the lowest NLL of the runs that the recommended one was chosen from
    gap: Comparison | None  # of the recommended run against the best, if they differ


def compare_runs(folder: Path, names: Sequence[str]) -> Standings:
    runs = read_runs(folder, names)
    baseline = runs[0]
    vals = {run.revision.name: run.val for run in runs if run.val is not None}
    comparisons = {}
    if baseline.val is not None:
        others = {name: val for name, val in vals.items() if name != baseline.revision.name}
        comparisons = ranking.against(baseline.val, ranking.comparable_with(baseline.val, others))

    seconds = {run.revision.name: _cost(run, runs) for run in runs if run.seconds}
    recommended = best = gap = None
    if len(contenders := ranking.contenders(vals)) > 1:
        # A run can be worse than the baseline, and yet too unlike the best to be told from it.
        worse = [name for name, each in comparisons.items() if each.verdict == "worse"]
        recommended, best, gap = ranking.cheapest_good_run(contenders, seconds, ruled_out=worse)

    differing = dict.fromkeys(
        name
        for run in runs
        for name, value in run.params.items()
        if value != baseline.params.get(name)
    )
    standings = []
    for run in runs:
        name, summary = run.revision.name, run.summary
        comparison = comparisons.get(name)
        verdict: Verdict = comparison.verdict if comparison else "not comparable"
        val = summary.shipped["val"] if summary else ShippedFigures()
        standing = Standing(
            name=name,
            nll=val.nll_after,
            verdict=None if run is baseline else verdict,
            reason=_reason(run, baseline),
            difference=comparison.difference if comparison else None,
            interval=comparison.interval if comparison else None,
            params={key: run.params[key] for key in differing if key in run.params},
            stale=run.is_stale,
            ships=summary.bundled if summary else None,
            seconds=seconds.get(name),
            val=val,
            test=summary.shipped["test"] if summary else ShippedFigures(),
            held_out_digest=summary.held_out.digest if summary else None,
            recommended=name == recommended,
            command=command_to_apply(folder, run) if name == recommended else None,
        )
        standings.append(standing)
    return Standings(standings, best, gap)


def _cost(run: StoredRun, runs: Sequence[StoredRun]) -> float:
    """Seconds of training. The same probe costs the same, however busy the machine was."""

    def work(each: StoredRun) -> tuple[object, ...]:
        return len(each.val or ()), *map(each.params.get, PROBE_WORK)

    alike = (each for each in runs if each.seconds and work(each) == work(run))
    return min(each.seconds["probe"] for each in alike) + run.seconds["finetune"]


def _reason(run: StoredRun, baseline: StoredRun) -> str | None:
    if run.val is None:
        return run.problem
    if baseline.val is None:
        return "the baseline has no validation logits"
    return ranking.why_not_comparable(run.val, baseline.val)
