"""Parquet as a label table, and as shards that hold the images."""

import json
import sys

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from calitune.core.errors import CalituneError
from calitune.dataset.params import DataParams
from calitune.dataset.sources.listing import list_source
from calitune.dataset.sources.suggest import suggest_options

CLASSES = ["owl", "cat", "dog"]
CLASS_LABEL = {"names": CLASSES, "_type": "ClassLabel"}


@pytest.fixture
def shard(source, put):
    """Write a shard as the library `datasets` does. Each image is named after its label."""

    def shard(name, labels, feature=CLASS_LABEL, title="label"):
        names = [f"{name.replace('/', ' ')} {n} {label}.png" for n, label in enumerate(labels)]
        images = [{"bytes": put(f"../files/{each}").read_bytes(), "path": each} for each in names]
        features = {"img": {"_type": "Image"}, title: feature}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(
            pa.table({"img": images, title: labels}, metadata=metadata), source / name
        )

    return shard


def listed(source, **data):
    return list_source(DataParams(source=str(source), **data), source)


def test_a_parquet_table_gives_what_its_csv_gives(run, put, source):
    table = pd.DataFrame({"path": [f"{n}.png" for n in range(13)], "label": [1, 2] * 6 + [None]})
    for name in table["path"]:
        put(name)
    table.astype({"label": "Int64"}).to_csv(source / "t.csv", index=False)
    expected = run(table="t.csv").files
    (source / "t.csv").unlink()
    for frame in (table, table.set_index("path")):
        frame.to_parquet(source / "t.parquet")
        assert run(table="t.parquet").files == expected
    assert suggest_options(source, DataParams())[1] == "  -S data.table=t.parquet"


@pytest.mark.parametrize("form", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_shards_give_their_splits_and_the_names_of_their_classes(run, shard, source, put, form):
    for split, number in [("train", 0), ("train", 1), ("validation", 0), ("test", 0)]:
        shard(form.format(split, number), [0, 1, 2], title="kind")
    put("figure.png")
    result = run()
    assert (result.info.classes, len(result.manifest)) == (CLASSES, 12)
    for id, (label, split) in result.manifest.items():
        assert f" {CLASSES.index(label)}.png#" in id and split in id
    assert suggest_options(source, DataParams()) == []


def test_minus_one_is_no_label_and_lists_are_several(shard, source):
    shard("all.parquet", [0, 2, -1])
    listing = listed(source / "all.parquet")
    assert ([e.label for e in listing.entries], len(listing.unlabelled)) == (["owl", "dog"], 1)
    shard("all.parquet", [[0, 2], [], [1]], {"feature": CLASS_LABEL, "_type": "List"})
    assert [entry.label for entry in listed(source).entries] == ["dog|owl", "", "cat"]


def test_images_beside_shards_are_named_and_a_tables_bytes_are_no_images(shard, source, fill):
    fill("more")
    table = pd.DataFrame({"path": ["0.png", "1.png"], "label": [*"ab"], "digest": [b"1", b"2"]})
    table.to_parquet(source / "t.parquet")
    assert [e.id for e in listed(source, table="t.parquet").entries] == ["more/0.png", "more/1.png"]
    shard("t.parquet", [0, 1])
    assert [(f.code, f.folders) for f in listed(source).findings] == [("unused_folders", ["more"])]


def test_class_names_rename_a_shards_classes(shard, source):
    shard("all.parquet", [0, 1, 2])
    assert [e.label for e in listed(source, class_names=[*"xyz"]).entries] == [*"xyz"]


def test_faulty_shards_are_refused_with_the_cause(shard, source, monkeypatch):
    shard("full/train.parquet", [0, 1])
    shard("cropped/train.parquet", [0, 5])
    with pytest.raises(CalituneError, match="cropped, full each hold shards for train"):
        listed(source)
    with pytest.raises(CalituneError, match="has the label 5, and names only 3"):
        listed(source, exclude=["full"])
    assert len(listed(source, table="full/train.parquet").entries) == 2
    for content, cause in [(b"PAR1", "as Parquet"), (b"version https://git-lfs.", "git lfs pull")]:
        (source / "cropped/train.parquet").write_bytes(content)
        with pytest.raises(CalituneError, match=f"cropped/train.parquet.*{cause}"):
            listed(source)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(CalituneError, match=r"calitune\[parquet\]: pip install pyarrow"):
        listed(source)
