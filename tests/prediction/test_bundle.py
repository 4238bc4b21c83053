"""A bundle opens whole, or is refused by name."""

import json

import pytest

from calitune import CalituneError, Predictor
from calitune.bundle import open_bundle


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.json", dict.clear, r"model\.json is damaged"),
        ("bundle.json", dict.clear, r"bundle\.json is damaged"),
        ("bundle.json", lambda b: b["classes"].pop(), r"bundle\.json is damaged: it names 9"),
        ("bundle.json", lambda b: b["classes"].reverse(), r"damaged: its classes are not those"),
        ("bundle.json", lambda b: b["calibration"].update(temperature=0), "damaged: .*temperature"),
        ("bundle.json", lambda b: b.pop("familiarity"), r"bundle\.json is damaged"),
        ("bundle.json", lambda b: b.update(format=99), r"bundle\.json has format 99"),
    ],
)
def test_a_changed_description_is_refused_by_name(bundle, name, change, message):
    edit(bundle / name, change)
    with pytest.raises(CalituneError, match=message):
        Predictor(bundle)


@pytest.mark.parametrize(
    "name", ["bundle.json", "model.json", "weights.safetensors", "familiarity.safetensors"]
)
def test_a_file_that_is_cut_short_or_missing_is_named(bundle, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-9])
    with pytest.raises(CalituneError, match=f"{name} is damaged"):
        Predictor(bundle)
    (bundle / name).unlink()
    with pytest.raises(CalituneError, match=f"it has no {name}"):
        Predictor(bundle)


def test_an_unfamiliar_share_of_zero_leaves_familiarity_out(make_bundle, tiny, pool, noise):
    folder = make_bundle(tiny, pool, unfamiliar_share=0)
    assert open_bundle(folder).familiarity is None
    assert not (folder / "familiarity.safetensors").exists()
    predictions = list(Predictor(folder).predict(noise))
    assert all(p.reason != "unfamiliar" and p.distance is None for p in predictions)
