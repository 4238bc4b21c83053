"""What a run says and refuses before anything trains."""

import io

import numpy as np
import pandas as pd
import pytest

from calitune import CalituneError
from calitune.core import progress
from calitune.core.workspace import Workspace
from calitune.pipeline.early_checks import check_decision
from calitune.pipeline.params import parse_params
from stages import prepare


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A workspace with 20 validation images of two classes, and what `prepare` said."""
    splits = ["train"] * 20 + ["val"] * 20 + ["test"] * 2
    pixels = np.random.default_rng(0).integers(0, 256, (len(splits), 8, 8), dtype=np.uint8)
    frame = pd.DataFrame({"path": list(pixels), "label": ["good", "defect"] * 21, "split": splits})
    workspace = Workspace(tmp_path_factory.mktemp("prepared"), False, frame, corrections=None)
    with progress.shown(printed := io.StringIO()):
        prepare.main(parse_params({"data": {"image_size": 16, "folds": 0}}), workspace)
    return workspace, printed.getvalue()


def test_a_small_validation_set_is_no_reason_to_lower_the_target(prepared):
    _, said = prepared
    assert "defect" in said and "target_accuracy" not in said


@pytest.mark.parametrize(
    "decision", [lambda name: {"positive_class": name}, lambda name: {"max_missed": {name: 0.02}}]
)
def test_a_decision_must_name_a_class_that_the_data_has(prepared, decision):
    workspace, _ = prepared
    check_decision(parse_params({"decision": decision("defect")}), workspace)
    with pytest.raises(CalituneError, match="defekt"):
        check_decision(parse_params({"decision": decision("defekt")}), workspace)
