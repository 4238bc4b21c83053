import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

from calitune import CalituneError
from calitune.core.dataset import DatasetInfo
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.split import Split, rows_from
from calitune.core.task import SingleLabel

ROWS = pd.DataFrame(
    {
        "id": ["01", "NA", "گربه"],
        "group": ["b", "a", "b"],
        "fold": [0, 1, 0],
        "subgroup:id": ["", "x", "1"],
    }
)
OUTPUTS = Outputs(
    np.array([[1.0, 0], [9e3, -9e3], [0, 2]]), np.array([0, 1, 1]), ROWS, SingleLabel(("a", "b"))
)


def test_outputs_survive_their_file_and_join_again(tmp_path):
    Outputs.join(OUTPUTS.take([0]), OUTPUTS.take([1, 2])).save(tmp_path / "a.npz")
    loaded = Outputs.load(tmp_path / "a.npz")
    pd.testing.assert_frame_equal(loaded.rows, ROWS)
    assert loaded.groups.tolist() == [1, 0, 1] and loaded.task == OUTPUTS.task
    assert (loaded.logits == OUTPUTS.logits).all()


def test_nll_is_scipys():
    expected = -log_softmax(OUTPUTS.logits / 3, axis=1)[[0, 1, 2], OUTPUTS.targets]
    np.testing.assert_allclose(OUTPUTS.nll(3), expected)


def test_a_fold_is_a_view(digits, pool):
    fold = pool.split.take(pool.cross_validated().folds[1].training)
    assert np.shares_memory(fold.images[0], digits[0].images)
    assert np.shares_memory(fold.images[-1], digits[1].images)
    assert 1 not in set(fold.rows["fold"])


def test_format_1_numbers_groups_within_a_split_and_has_no_folds():
    def split(name):
        arrays = {"labels": np.zeros(12), "ids": np.array([f"{name}{n}" for n in range(12)])}
        rows = rows_from(arrays | {"groups": np.arange(12) // 2})
        return Split(np.zeros((12, 1, 1, 3)), arrays["labels"], rows)

    pool = Pool.of(split("train"), split("val"), cross_validate=True)
    groups = pool.split.groups
    assert len(set(groups)) == 12 and len(pool.folds) == 5
    assert not any(set(groups[fold.training]) & set(groups[fold.validation]) for fold in pool.folds)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "is damaged: classes"),
        ("[", "is damaged: it is not valid JSON"),
        ('{"format": 99}', "has format 99.* Upgrade"),
        ('{"classes": ["a", "b"], "preprocessing": {"size": 0}}', "damaged: preprocessing.size"),
    ],
)
def test_a_damaged_or_newer_record_is_named(tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(CalituneError, match=rf"dataset\.json .*{message}"):
        DatasetInfo.load(tmp_path / "dataset.json")


def test_logits_that_were_cut_short_are_named(tmp_path):
    OUTPUTS.save(path := tmp_path / "val.npz")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(CalituneError, match=r"val\.npz is damaged"):
        Outputs.load(path)
