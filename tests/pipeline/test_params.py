import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from calitune.core.errors import CalituneError
from calitune.pipeline.params import Params, load_params, read_yaml

FILE = Path(__file__).parents[2] / "params.yaml"


def edited(tmp_path, old, new):
    text = FILE.read_text()
    assert old in text
    (tmp_path / "params.yaml").write_text(text.replace(old, new))
    return tmp_path / "params.yaml"


def test_the_file_lists_every_parameter_at_its_default_with_a_comment():
    assert YAML(typ="safe").load(FILE) == Params().model_dump()
    assert all(" # " in line for line in FILE.read_text().splitlines() if re.search(r": \S", line))


@pytest.mark.parametrize("typed", ["1e-05", "'1e-05'", "0.00001", "1.0E-5"])
def test_a_rate_is_a_number_however_it_is_typed(tmp_path, typed):
    path = edited(tmp_path, "base_lr: auto", f"base_lr: {typed}")
    assert load_params(path).finetune.base_lr == 1e-5


def as_dvc_reads(text):
    return YAML(typ="safe", pure=True).load(text)


WORDS = ["no", "off", "Yes", "NA", "None", "null", "~", "True", "'01'", "[4, 3, 2]"]
NUMBERS = ["1e-05", "01", "010", "0o17", "0x1F", "1_000", "1:30", ".5", "-.inf", "1."]


@pytest.mark.parametrize("typed", WORDS + NUMBERS)
def test_a_value_means_what_it_means_to_dvc(typed):
    assert repr(read_yaml(f"key: {typed}")) == repr(as_dvc_reads(f"key: {typed}"))


@given(st.from_regex(r"[-+]?([0-9]{1,3}[._]?|\.)[0-9]{1,2}([eE][-+]?[0-9]|:30)?", fullmatch=True))
def test_any_number_means_what_it_means_to_dvc(typed):
    assert repr(read_yaml(f"key: {typed}")) == repr(as_dvc_reads(f"key: {typed}"))


@pytest.mark.parametrize("typed", ["2024-01-01", "2024-13-01", "2024-01-01 10:00:00", "="])
def test_a_date_or_a_sign_stays_text(typed):
    assert read_yaml(f"key: {typed}") == {"key": typed}


def test_anchors_are_followed():
    values = read_yaml("a: &a {x: 1, y: 2}\nb: &b {<<: *a, y: 3}\nc: {<<: *b, x: 4}")
    assert (values["b"], values["c"]) == ({"x": 1, "y": 3}, {"x": 4, "y": 3})


def test_keywords_ignore_case(tmp_path):
    params = load_params(FILE, ["finetune.optimizer=SGD", "finetune.epochs=Auto"])
    assert (params.finetune.optimizer, params.finetune.epochs) == ("sgd", "auto")
    assert load_params(FILE, ["model.weights=Random"]).model.weights == "random"
    assert load_params(FILE, ["data.source=Auto"]).data.source == "Auto"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "params.yaml").write_text(FILE.read_text(), encoding, newline="\r\n")
    assert load_params(tmp_path / "params.yaml") == Params()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bn_policy: auto", "bn_polcy: train", r"finetune.bn_polcy .* mean bn_policy\?"),
        ("bn_policy: auto", "bn_policy: off", "finetune.bn_policy .* frozen_stats, frozen, group"),
        (" decay: auto", " decay: 0", "finetune.decay is 0; it accepts a number above 0"),
        ("epochs: auto", "epochs: -1", "finetune.epochs is -1; it accepts a whole number from 0"),
        ("epochs: auto", "epochs: 2.5", "finetune.epochs is 2.5"),
        ("epochs: auto", "epochs: true", "finetune.epochs is True"),
        ("base_lr: auto", "base_lr: .nan", "finetune.base_lr is nan"),
        ("base_lr: auto", "base_lr: 0,001", "finetune.base_lr is '0,001'"),
        ("timm:resnet18", "resnet18", "model.backbone .* timm:NAME"),
        ("calibration:", "calibraton:", r"calibraton .* mean calibration\?"),
        ("\ndata:", "\nModel: {}\ndata:", r"Model .* mean model\?"),
        ("\ndata:", "\nepochs: 3\ndata:", "epochs is not a parameter"),
        ("\ndata:", "\nfinetune.epochs: 3\ndata:", "finetune.epochs is not a parameter"),
        ("  bins: 15", "\tbins: 15", "not valid YAML"),
        ("  bins: 15", "  bins: 15\n  bins: 10", "duplicate key 'bins'"),
        ("  bins: 15", "  <<: {}\n  bins: 15\n  bins: 10", "duplicate key 'bins'"),
    ],
)
def test_a_fault_names_the_key_and_what_it_accepts(tmp_path, old, new, message):
    with pytest.raises(CalituneError, match=message):
        load_params(edited(tmp_path, old, new))


def test_sections_that_calitune_does_not_know_are_the_users(tmp_path):
    own = "costs: {epochs: 3, miss: 50}\nsite: Leeds\nmetadata: [a]\n"
    assert load_params(edited(tmp_path, "\ndata:", f"\n{own}data:")) == Params()
    with pytest.raises(CalituneError, match="costs is not a parameter"):
        load_params(FILE, ["costs.miss=1"])


@pytest.mark.parametrize("sign", ["|", ",", ">", "-", "#", ":", "&", "*", " ", " | "])
def test_a_separator_needs_no_quotes_of_yamls(sign):
    for typed in (sign, f"'{sign}'"):
        assert load_params(FILE, [f"data.label_separator={typed}"]).data.label_separator == sign


def test_a_remote_stands_for_each_clones_own_folder(tmp_path):
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc/config").write_text("['remote \"images\"']\nurl = /not/here\n")
    path = edited(tmp_path, "source: data/example", "source: remote://images/all.npz")
    assert load_params(path).data.source == "/not/here/all.npz"  # later stages read no image
    with pytest.raises(CalituneError, match="dvc remote modify --local images url FOLDER"):
        load_params(path, needs_images=True)
    (tmp_path / ".dvc/config.local").write_text(f"['remote \"images\"']\nurl = {tmp_path}\n")
    assert load_params(path, needs_images=True).data.source == f"{tmp_path}/all.npz"
    with pytest.raises(CalituneError, match="dvc remote add --local other FOLDER"):
        load_params(path, ["data.source=remote://other"])


@pytest.mark.parametrize("override", ["finetune.epochs", "seed.x=1", "seed=["])
def test_a_malformed_override_is_refused(override):
    with pytest.raises(CalituneError, match="KEY=VALUE"):
        load_params(FILE, [override])
