"""Wrong labels are planted, and must be found."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from calitune.checks.audit import audit_labels
from calitune.core.outputs import Outputs
from calitune.core.split import numbered_rows
from calitune.core.task import UNKNOWN, MultiLabel, SingleLabel


def audited(spread, wrong_proportion, rows=2000, seed=0):
    """Calibrated logits for five classes, with some labels then changed at random."""
    random = np.random.default_rng(seed)
    logits = spread * random.normal(size=(rows, 5))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    wrong = random.random(rows) < wrong_proportion
    labels[wrong] = (labels[wrong] + random.integers(1, 5, wrong.sum())) % 5
    outputs = Outputs(logits, labels, numbered_rows(rows), SingleLabel(tuple("abcde")))
    return *audit_labels(outputs, Path("suspects.csv")), wrong


def test_wrong_labels_come_first_and_are_counted():
    audit, table, wrong = audited(spread=8, wrong_proportion=0.1)
    assert list(table) == ["id", "label", "suggested", "score"]
    assert sorted(table["id"].astype(int)) == list(range(2000))
    assert table["score"].is_monotonic_decreasing
    assert roc_auc_score(wrong[table.index], table["score"]) > 0.95
    assert audit.estimated_wrong == pytest.approx(wrong.sum(), rel=0.2)
    assert all(
        wrong[s.row] and s.id == str(s.row) and s.label != s.suggested for s in audit.suspects
    )
    [finding] = audit.findings
    assert finding.code == "suspect_labels" and finding.table == "suspects.csv"
    assert (finding.wrong, finding.labels) == (audit.estimated_wrong, 2000)


@pytest.mark.parametrize("spread", [0.0, 1.0, 4.0])
@pytest.mark.parametrize("rows", [200, 2000])
def test_a_weak_models_own_mistakes_are_seldom_blamed_on_the_labels(spread, rows):
    alarms = [bool(audited(spread, 0, rows, seed)[0].findings) for seed in range(20)]
    assert sum(alarms) <= 3


def test_a_multi_label_row_is_as_suspect_as_its_least_likely_cell():
    random = np.random.default_rng(0)
    logits = 10 * random.normal(size=(1000, 4))
    cells = (logits + random.logistic(size=logits.shape) > 0).astype(np.int8)
    wrong = random.random(cells.shape) < 0.03
    cells = np.where(wrong, 1 - cells, cells)
    logits[0], cells[0] = [50, -50, 50, 50], [1, 1, 0, UNKNOWN]
    outputs = Outputs(logits, cells, numbered_rows(1000), MultiLabel(tuple("abcd")))
    audit, table = audit_labels(outputs, Path("suspects.csv"))
    assert table.iloc[0].tolist()[:3] == ["0", "a|b", "a|c"]
    assert roc_auc_score(wrong.any(1)[table.index], table["score"]) > 0.9
    assert audit.estimated_wrong == pytest.approx(wrong.sum(), rel=0.25)
    assert audit.findings[0].labels == 3999  # the known cells
