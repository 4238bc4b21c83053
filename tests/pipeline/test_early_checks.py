"""What `prepare` says about the referral target, against the search for the threshold itself."""

import io
import re

import numpy as np
import pandas as pd
import pytest

from calitune.core import progress
from calitune.core.callers import Caller, FitCaller, advising
from calitune.core.workspace import Workspace
from calitune.decisions.thresholds import referral_threshold
from calitune.pipeline.params import parse_params
from stages import prepare


def said(folder, val, is_project=True, per_group=1, folds=0):
    splits = ["train"] * 20 + ["val"] * val + ["test"] * 2
    pixels = np.random.default_rng(0).integers(0, 256, (len(splits), 8, 8), dtype=np.uint8)
    rows = np.arange(len(splits))
    columns = {"path": list(pixels), "label": rows % 2, "split": splits, "p": rows // per_group}
    data = {"image_size": 16, "folds": folds, "group_column": "p" if per_group > 1 else None}
    workspace = Workspace(folder, is_project, pd.DataFrame(columns), corrections=None)
    you = Caller() if is_project else FitCaller(None, folder, {})
    with advising(you), progress.shown(printed := io.StringIO()):
        prepare.main(parse_params({"data": data}), workspace)
    return printed.getvalue()


@pytest.mark.parametrize(("val", "per_group"), [(70, 1), (72, 1), (73, 1), (100, 2), (146, 2)])
def test_it_warns_exactly_when_a_perfect_model_would_refer_all(
    tmp_path, monkeypatch, val, per_group
):
    def is_supported(target):
        groups = np.arange(val) // per_group
        return referral_threshold(np.ones(val), np.ones(val, bool), groups, target) is not None

    monkeypatch.chdir(tmp_path)
    text = said(tmp_path, val, per_group=per_group)
    assert ("takes 73 independent" in text) == (not is_supported(0.95)) == (val / per_group < 73)
    for target in map(float, re.findall(r"-S decision.target_accuracy=([\d.]+)", text)):
        assert is_supported(target) and not is_supported(target + 0.01)


def test_folds_are_advised_where_they_would_do_and_fit_is_advised_in_its_own_terms(tmp_path):
    text = said(tmp_path / "one", 70, is_project=False)
    assert 'params={"data.folds": 5}' in text and '{"decision.target_accuracy": 0.94}' in text
    assert "referred" not in said(tmp_path / "folds", 70, is_project=False, folds=5)
    assert "data.folds" not in said(tmp_path / "fewer", 50, is_project=False)
