"""Evaluate a pipeline's models, or one model from anywhere, before and after calibration."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from calitune.core.errors import CalituneError
from calitune.core.facts import Facts
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN
from calitune.decisions.decide import decide
from calitune.decisions.rules import MostProbable
from calitune.decisions.stored import Calibration
from calitune.evaluation import findings as found
from calitune.evaluation.choices import choices_for
from calitune.evaluation.comparison import compare, compare_models
from calitune.evaluation.forecasts import reliability, risk_coverage
from calitune.evaluation.intervals import Bootstrap, temperature_interval
from calitune.evaluation.metrics import Results, results_of, score_split
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.relatives import measure_unrelated, unless_too_few_groups
from calitune.evaluation.shipped import (
    DecidedRows,
    allowing_for_threshold_error,
    measure_shipped,
    score_decisions,
)
from calitune.evaluation.shipping import regime_to_ship
from calitune.evaluation.stored import (
    OUTSIDE,
    Assessment,
    Comparison,
    DecisionScores,
    Evaluation,
    HeldOut,
    Referral,
    Scores,
)
from calitune.familiarity.drift import Drift
from calitune.proportions import independent_units

FEWEST_GROUPS_FOR_TEMPERATURE = 30  # with fewer, its interval covers too seldom
NO_MINIMUM = {
    "no_mistakes": "validation has no mistake",
    "no_signal": "the logits say nothing about the labels",
}
NO_DIFFERENCE = Comparison(verdict="cannot tell", difference=0, interval=(0, 0), p_value=1)


def evaluate_run(
    calibrations: Mapping[str, Calibration],
    val: Mapping[str, Outputs],
    test: Mapping[str, Outputs],
    settings: CalibrationParams,
    earlier: Sequence[Facts] = (),
    unfamiliar: np.ndarray | None = None,
    unfamiliar_val: np.ndarray | None = None,
    drift: Drift | None = None,
    learnt: Collection[str] = (),
) -> tuple[Evaluation, list[Facts]]:
    """Assess each regime, and compare the last with the first. The mappings are by regime.

    `earlier` findings come first in the result. `unfamiliar`, (N,) booleans, marks the held-out
    rows that the bundled model refers as unlike its training images, and `unfamiliar_val` the
    validation rows. `drift` says how the held-out rows have drifted, if they have. `learnt` are
    the names of the groups that trained or calibrated.
    """
    if any((split.targets == UNKNOWN).all() for split in test.values()):
        raise CalituneError("every label of every held-out image is unknown.")
    same_as = _repeats(calibrations, val, test)
    models = {name: each for name, each in calibrations.items() if name not in same_as}
    bundled = regime_to_ship(models, val)
    assessed = {
        name: assess(calibration, val.get(name), test.get(name), settings)
        for name, calibration in models.items()
    }

    findings: list[Facts] = []
    # The bundled model's first, since a finding about the data is listed only once.
    for name in sorted(models, key=lambda name: name != bundled):
        findings += _of_calibration(models[name], fitted_here=name in val)
        if figures := assessed[name].test:
            findings += found.about_size(test[name])
            findings += found.about_calibration(figures, _regime(name))

    shipped = shipped_val = unrelated = verdict = None
    if bundled in val:
        decided = DecidedRows.of(models[bundled], val[bundled], unfamiliar_val)
        shipped_val = score_decisions(decided, settings)
    if test:
        shipped = measure_shipped(models[bundled], test[bundled], settings, unfamiliar)
        if (fitted_on := val.get(bundled)) is not None:
            shipped = allowing_for_threshold_error(
                shipped, independent_units(fitted_on.groups, len(fitted_on))
            )
        has_relative = np.isin(test[bundled].subjects, list(learnt))
        shipped = unless_too_few_groups(shipped, test[bundled], has_relative)
        if has_relative.any():
            unrelated = measure_unrelated(
                models[bundled], test[bundled], settings, unfamiliar, has_relative
            )
        findings += found.about_shipped(
            shipped, assessed[bundled], test[bundled], _regime(bundled), findings
        )
        findings += found.about_drift(drift, _regime(bundled))
    if test and len(calibrations) > 1:
        first, *_, last = calibrations
        verdict = NO_DIFFERENCE
        if same_as.get(last) != first:
            verdict = compare_models(test[last], test[first], settings.resamples)
        findings += found.about_comparison(verdict, test[first], test[last], last)

    judged = (test or val)[bundled]
    out_of_fold = bundled in val and "fold" in val[bundled].rows
    evaluation = Evaluation(
        classes=list(judged.classes),
        task_name=judged.task.name,
        grouped=judged.groups is not None,
        folds=val[bundled].rows["fold"].nunique() if out_of_fold else 0,
        settings=settings,
        bundled=bundled,
        shipped=shipped,
        shipped_val=shipped_val,
        choices=choices_for(models[bundled], val[bundled]) if bundled in val else [],
        unrelated=unrelated,
        finetune_verdict=verdict,
        same_as=same_as,
        regimes={name: assessed[same_as.get(name, name)] for name in calibrations},
    )
    return evaluation, found.merged(earlier, findings)


def evaluate_model(
    calibration: Calibration,
    val: Outputs | None,
    test: Outputs | None,
    settings: CalibrationParams,
    earlier: Sequence[Facts] = (),
    unfamiliar: np.ndarray | None = None,
    drift: Drift | None = None,
) -> tuple[Evaluation, list[Facts]]:
    """Evaluate one model from outside a pipeline, on validation rows, held-out rows, or both."""
    splits = ({} if split is None else {OUTSIDE: split} for split in (val, test))
    val_by_name, test_by_name = splits
    calibrations = {OUTSIDE: calibration}
    return evaluate_run(
        calibrations, val_by_name, test_by_name, settings, earlier, unfamiliar, None, drift
    )


def assess(
    calibration: Calibration, val: Outputs | None, test: Outputs | None, settings: CalibrationParams
) -> Assessment:
    """One model's scores on each split, and its temperature's interval. Nothing is refitted."""
    splits: dict[str, Scores] = {}
    targets = calibration.decision
    for name, split, score in (("val", val, split_scores), ("test", test, _held_out)):
        if split is None:
            continue
        splits[name] = score(calibration, split, settings)
        if calibration.positive is not None:
            positive_class = split.classes[calibration.positive]
            targets = targets.model_copy(update={"positive_class": positive_class})

    withheld = no_temperature_interval(calibration, val)
    interval = None
    if val is not None and withheld is None:
        interval = temperature_interval(val, calibration.temperature)
    temperature = {
        "temperature": calibration.temperature,
        "temperature_interval": interval,
        "temperature_withheld": withheld,
    }
    return Assessment.model_validate(temperature | {"targets": targets} | splits)


def no_temperature_interval(calibration: Calibration, val: Outputs | None) -> str | None:
    """Why the temperature gets no interval, if it gets none."""
    if val is None:
        return "it was fitted on other images"
    if calibration.offsets is not None:
        return "it has offsets"
    units = independent_units(val.groups, len(val))
    if units < min(FEWEST_GROUPS_FOR_TEMPERATURE, len(val)):
        return f"there are fewer than {FEWEST_GROUPS_FOR_TEMPERATURE} groups"
    return NO_MINIMUM.get(calibration.outcome) or Bootstrap(None, len(val), 0).too_few


def split_scores(calibration: Calibration, split: Outputs, settings: CalibrationParams) -> Scores:
    return score_split(results_of(split, None, settings), results_of(split, calibration, settings))


def _held_out(calibration: Calibration, test: Outputs, settings: CalibrationParams) -> HeldOut:
    before, after = results_of(test, None, settings), results_of(test, calibration, settings)
    verdict = compare(
        after.nll.values,
        before.nll.values,
        test.groups,
        higher_is_better=False,
        resamples=settings.resamples,
        unseen=after.nll.unseen[1] - before.nll.unseen[1],
    )
    most_probable = decide(calibration.under(MostProbable()), test.task, test.logits)
    return HeldOut(
        **dict(score_split(before, after)),
        calibration_verdict=verdict,
        before=_decision_scores(calibration.uncalibrated(), before),
        after=_decision_scores(calibration, after),
        mistakes=after.mistakes(most_probable),
    )


def _decision_scores(calibration: Calibration, results: Results) -> DecisionScores:
    test, forecasts = results.outputs, results.forecasts
    decisions = decide(calibration, test.task, test.logits)
    rows = DecidedRows.of(calibration, test)
    kept = score_decisions(rows, results.settings).decided_accuracy
    return DecisionScores(
        referral=Referral(
            threshold=calibration.least_confidence,
            kept=kept.rows / len(test),
            accuracy=kept.value,
            interval=kept.interval,
        ),
        sets=results.sets(calibration, decisions),
        sensitivity_threshold=calibration.thresholds.sensitivity,
        rules=results.rule_scores(calibration),
        reliability=reliability(forecasts.probability, forecasts.came_true, results.settings.bins),
        risk_coverage=risk_coverage(decisions.confidence, rows.hits),
    )


def _repeats(
    calibrations: Mapping[str, Calibration], *splits: Mapping[str, Outputs]
) -> dict[str, str]:
    """Regimes whose logits are an earlier one's, as a fine-tune of no epochs has the probe's."""
    names, same_as = list(calibrations), {}
    for place, name in enumerate(names):
        for earlier in names[:place]:
            pairs = ((split[name].logits, split[earlier].logits) for split in splits if split)
            if all(np.array_equal(*pair) for pair in pairs):
                same_as[name] = earlier
                break
    return same_as


def _of_calibration(calibration: Calibration, fitted_here: bool) -> list[Facts]:
    """The calibration's findings; on other data, only those of missing or unchecked thresholds."""
    if fitted_here:
        return calibration.findings
    endings = "_unsupported", "_unchecked", "_assumed", "_estimated"
    return [finding for finding in calibration.findings if finding.code.endswith(endings)]


def _regime(name: str) -> str | None:
    return None if name == OUTSIDE else name
