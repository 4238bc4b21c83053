"""The bundled model under its rule: figures, subgroups and findings."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

from calitune.decisions.decide import decide
from calitune.evaluation import run
from calitune.evaluation.facts import CalibrationHurt
from calitune.evaluation.findings import merged
from calitune.evaluation.shipped import allowing_for_threshold_error, measure_shipped
from calitune.evaluation.subgroups import by_subgroup
from tests.evaluation.simulated import QUICK, evaluated, fitted, outputs, softmax_model, two_classes


def with_columns(split, **columns):
    named = {f"subgroup:{name}": np.asarray(cells).astype(str) for name, cells in columns.items()}
    return replace(split, rows=split.rows.assign(**named))


@pytest.mark.parametrize("rule", ["most_probable", "balanced", "sensitivity"])
def test_the_figures_are_those_of_the_labels_that_ship(rule):
    val, test = (two_classes(seed, 1500, positives=0.15, scale=2) for seed in (0, 1))
    unfamiliar = np.arange(1500) % 50 == 0
    shipped = evaluated(val, test, unfamiliar, rule=rule)[0].shipped
    decisions = decide(fitted(val, rule=rule), test.task, test.logits)
    labels, truth, referred = decisions.labels, test.targets, decisions.unsure | unfamiliar

    assert shipped.accuracy.value == metrics.accuracy_score(truth, labels)
    assert shipped.referred.count == referred.sum() and shipped.unfamiliar.count == 30
    assert shipped.decided_accuracy.value == (labels == truth)[~referred].mean()
    assert sum(shipped.outcomes.escaped) == ((labels != truth) & ~referred).sum()
    two = shipped.two_classes
    precision, recall, *_ = metrics.precision_recall_fscore_support(truth, labels)
    assert [two.specificity.value, two.sensitivity.value] == pytest.approx(recall)
    assert [two.npv.value, two.ppv.value] == pytest.approx(precision)
    assert ((decisions.probabilities[:, 1] >= two.threshold) == labels).all()
    assert (labels[shipped.mistakes.row] != truth[shipped.mistakes.row]).all()


def test_a_healthy_model_has_no_findings():
    assert evaluated(softmax_model(0, 1000, scale=2), softmax_model(1, 1000, scale=2))[1] == {}


def test_coverage_is_missed_only_beyond_the_sampling_error_of_its_threshold():
    def verdict(seed, test):
        shipped = measure_shipped(fitted(softmax_model(seed, 240), max_missed=None), test, QUICK)
        return allowing_for_threshold_error(shipped, 240).targets["coverage"].verdict

    alike = [verdict(seed, softmax_model(100 + seed, 1500)) for seed in range(20)]
    assert "missed" not in alike and "within noise" in alike
    assert verdict(0, softmax_model(100, 1500, spread=2, scale=2.3)) == "missed"


def test_a_missed_sensitivity_is_named():
    val, test = (two_classes(seed, 1000, positives=0.1) for seed in (0, 1))
    fainter = test.logits - [0, 1.9] * (test.targets == 1)[:, None]
    evaluation, found = evaluated(val, replace(test, logits=fainter))
    check = evaluation.shipped.targets["sensitivity"]
    assert check.measured.value == pytest.approx(0.76, abs=0.1) and check.verdict == "missed"
    assert found["target_missed"].missed["sensitivity"] == check and check.target == 0.95


def test_a_rule_that_flags_nearly_everything_is_named():
    _, found = evaluated(*(two_classes(seed, 1000, positives=0.1, apart=0.1) for seed in (0, 1)))
    assert found["target_missed"].useless_specificity < 0.2
    assert list(found["class_never_predicted"].rows) == ["class1"]


def test_errors_that_escape_referral_are_counted_by_class_and_named():
    val, test = (two_classes(seed, 2000, positives=0.01) for seed in (0, 1))
    assert "errors_escape_referral" not in evaluated(val, test)[1]
    fainter = test.logits - [0, 6] * (test.targets == 1)[:, None]
    evaluation, found = evaluated(val, replace(test, logits=fainter))
    shipped = evaluation.shipped
    assert shipped.targets["accuracy"].verdict == "met"
    assert shipped.missed == shipped.outcomes.escaped[1] / shipped.per_class.rows[1] > 0.7
    assert (shipped.targets["max_missed"].verdict, shipped.targets["max_missed"].label) == (
        "missed",
        1,
    )
    counts = shipped.outcomes.escaped[1], shipped.per_class.rows[1]
    assert found["errors_escape_referral"].counts == {"class1": counts}


@pytest.mark.parametrize(("scale", "is_significant"), [(3, True), (1.05, False)])
def test_calibration_that_hurts_is_reported_and_kept(scale, is_significant):
    model = softmax_model(0, 500)
    logits = model.logits / fitted(model).temperature  # held-out rows that need no temperature
    evaluation, found = evaluated(
        replace(model, logits=scale * logits), replace(model, logits=logits)
    )
    hurt = found["calibration_hurt"]
    assert hurt.nll_after > hurt.nll_before and hurt.is_significant == is_significant
    assert evaluation.regimes["model"].temperature == pytest.approx(scale)


def test_held_out_rows_of_one_class_are_scored():
    test = outputs([[0, -2.0]] * 12, [0] * 12)
    evaluation, _ = evaluated(two_classes(0, 300, positives=0.2), test)
    two = evaluation.shipped.two_classes
    assert (two.roc, two.sensitivity.value, two.ppv.value) == (None, None, None)
    assert evaluation.shipped.targets["sensitivity"].verdict == "no rows"


def test_a_planted_gap_is_found_and_no_other():
    rng, test = np.random.default_rng(0), two_classes(1, 1500, positives=0.3)
    site, sex = rng.choice(["a", "b", "c"], 1500), rng.choice(["f", "m", ""], 1500)
    fainter = test.logits - [0, 2.5] * ((site == "b") & (test.targets == 1))[:, None]
    test = with_columns(replace(test, logits=fainter), site=site, sex=sex)
    evaluation, found = evaluated(two_classes(0, 500, positives=0.3), test)
    columns = evaluation.shipped.subgroups
    gaps = {(c.name, s.value): s.gaps for c in columns for s in c.subgroups if s.gaps}
    assert gaps == {("site", "b"): ["accuracy", "sensitivity"]}
    assert {(g.column, g.value): list(g.figures) for g in found["subgroup_gap"].gaps} == gaps
    assert columns[0].subgroups[0].figures["accuracy"].value == test.hits()[site == "a"].mean()


@pytest.mark.slow
def test_gaps_are_rare_by_chance_with_many_subgroups_of_alike_rows():
    rng, alarms = np.random.default_rng(0), []
    for seed in range(150):
        test = two_classes(seed, 600, group_size=10, alike=0.7)
        columns = {name: rng.integers(6, size=60)[test.groups] for name in "abc"}
        found = by_subgroup(with_columns(test, **columns), test.hits(), test.hits(), None)
        alarms.append(any(s.gaps for column in found for s in column.subgroups))
    assert np.mean(alarms) <= 0.05


def test_a_column_of_many_values_is_summarised():
    row = np.arange(600)
    columns = {"lesion": row // 2, "site": np.where(row < 100, -1, row), "age": 5 * (row % 4)}
    test = with_columns(softmax_model(0, 600), **columns)
    lesion, site, age = by_subgroup(test, test.hits(), test.hits(), None)
    assert (lesion.values, lesion.subgroups) == (300, [])
    assert {s.value: s.figures["accuracy"].rows for s in site.subgroups} == {"-1": 100, None: 500}
    assert [s.value for s in age.subgroups] == ["0", "5", "10", "15"]


def test_a_repeated_regime_is_assessed_once(monkeypatch):
    calls, assess = [], run.assess
    monkeypatch.setattr(run, "assess", lambda *given: calls.append(given) or assess(*given))
    val, test = softmax_model(0, 300), softmax_model(1, 300)
    both = [dict.fromkeys(["probe", "finetune"], x) for x in (fitted(val, "probe"), val, test)]
    evaluation, findings = run.evaluate_run(*both, QUICK)
    assert len(calls) == 1 and evaluation.same_as == {"finetune": "probe"}
    assert evaluation.bundled == "probe" and list(evaluation.regimes) == ["probe", "finetune"]
    assert "finetune" not in [finding.regime for finding in findings]


def test_any_number_of_models_of_any_name_can_be_evaluated():
    spreads = {"small": 1, "medium": 3, "large": 6}
    val = {name: softmax_model(0, 300, spread=spread) for name, spread in spreads.items()}
    calibrations = {name: fitted(split, name) for name, split in val.items()}
    evaluation, _ = run.evaluate_run(calibrations, val, val, QUICK)
    assert evaluation.bundled == "large" and list(evaluation.models) == list(spreads)


def test_a_finding_is_listed_once_per_regime():
    first = CalibrationHurt(regime="finetune", nll_before=0.1, nll_after=0.2, is_significant=True)
    again, of_probe = first.replace(nll_after=0.3), first.replace(regime="probe")
    assert merged([first], [again, of_probe, of_probe]) == [first, of_probe]


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_figures_that_ship_follow_the_rule_and_count_unfamiliar_rows(split):
    rows = {"val": two_classes(0, 600, 0.2), "test": two_classes(1, 500, 0.2)}
    strange = {name: np.arange(len(each)) % 7 == 0 for name, each in rows.items()}
    calibration = fitted(rows["val"], rule="balanced", target_accuracy=0.9)
    given = ({"probe": each} for each in (calibration, rows["val"], rows["test"]))
    evaluation, _ = run.evaluate_run(*given, QUICK, (), strange["test"], strange["val"])

    truth = rows[split].targets
    decisions = decide(calibration, rows[split].task, rows[split].logits)
    right, referred = decisions.labels == truth, decisions.unsure | strange[split]
    assert right.mean() != rows[split].hits().mean() and referred.mean() > decisions.unsure.mean()
    assert dict(evaluation.shipped_figures(split)) == pytest.approx(
        {
            "accuracy": right.mean(),
            "nll_after": -np.log(decisions.probabilities[np.arange(len(truth)), truth]).mean(),
            "referred": referred.mean(),
            "accuracy_decided": right[~referred].mean(),
            "missed": max((~right & ~referred)[truth == label].mean() for label in (0, 1)),
        }
    )


def test_where_all_is_referred_there_is_no_accuracy_of_the_rest():
    evaluation, _ = evaluated(*(two_classes(seed, 100, apart=0.3) for seed in (0, 1)))
    figures = evaluation.shipped_figures("val")
    assert (figures.referred, figures.accuracy_decided) == (1, None)


def test_escaped_mistakes_come_first_and_each_class_has_its_turn():
    labels = np.repeat([0, 1, 2, 3], 50)
    val = softmax_model(0, 1000)
    logits = 20.0 * np.eye(4)[labels]
    logits[:30], logits[50], logits[100] = [0, 30, 0, 0], [15, 0, 0, 0], [0.1, 0, 0, 0]
    mistakes = evaluated(val, outputs(logits, labels))[0].shipped.mistakes
    assert mistakes.row[:3] == [0, 50, 1] and all(mistakes.escaped)
    logits[1:30] = logits[30]
    mistakes = evaluated(val, outputs(logits, labels))[0].shipped.mistakes
    assert (mistakes.row, mistakes.escaped) == ([0, 50, 100], [True, True, False])
