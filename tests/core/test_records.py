import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

from calitune import CalituneError
from calitune.core.dataset import DatasetInfo
from calitune.core.outputs import Outputs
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


def test_nll_matches_scipys_log_softmax():
    expected = -log_softmax(OUTPUTS.logits / 3, axis=1)[[0, 1, 2], OUTPUTS.targets]
    np.testing.assert_allclose(OUTPUTS.nll(3), expected)


def test_a_fold_shares_its_pictures_memory_with_the_splits(digits, pool):
    fold = pool.split.take(pool.cross_validated().folds[1].training)
    assert np.shares_memory(fold.images[0], digits[0].images)
    assert np.shares_memory(fold.images[-1], digits[1].images)
    assert 1 not in set(fold.rows["fold"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "is damaged: classes"),
        ("[", "is damaged: it is not valid JSON"),
        ('{"format": 99}', "has format 99.* Upgrade"),
        ('{"format": 1}', "has format 1.* Run `dvc repro`"),
        ('{"classes": ["a", "b"], "preprocessing": {"size": 0}}', "damaged: preprocessing.size"),
    ],
)
def test_a_record_that_is_damaged_or_of_another_format_is_named(tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(CalituneError, match=rf"dataset\.json .*{message}"):
        DatasetInfo.load(tmp_path / "dataset.json")


def test_logits_that_were_cut_short_are_named(tmp_path):
    OUTPUTS.save(path := tmp_path / "val.npz")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(CalituneError, match=r"val\.npz is damaged"):
        Outputs.load(path)
