"""A DataFrame as the source, and as the corrections."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from calitune.core.errors import CalituneError

LABELS = ["cat", "dog"] * 10


@pytest.fixture
def frame(put):
    files = [put(f"{label}/{n}.png") for n, label in enumerate(LABELS)]
    return pd.DataFrame({"path": files, "label": LABELS})


def pictures(result):
    stores = result.stores.values()
    pairs = (pair for store in stores for pair in zip(store.images, store.targets, strict=True))
    return {(image.tobytes(), int(target)) for image, target in pairs}


def opened(path):
    return Image.open(io.BytesIO(path.read_bytes()))


@pytest.mark.parametrize(
    "cell",
    [
        lambda path: path.read_bytes(),
        lambda path: io.BytesIO(path.read_bytes()),
        opened,
        lambda path: np.array(opened(path)),
        lambda path: {"bytes": path.read_bytes(), "path": "same.png"},
        lambda path: {"bytes": path.read_bytes(), "path": None},
        lambda path: {"bytes": None, "path": str(path)},
    ],
)
def test_images_in_cells_give_what_their_files_give(run, frame, cell):
    held = pd.DataFrame({"image": [cell(path) for path in frame["path"]], "label": LABELS})
    result = run(held)
    assert pictures(result) == pictures(run(frame))
    assert run(held[::-1]).manifest == result.manifest


def test_copies_in_cells_are_kept_and_bad_cells_are_named(run, frame):
    cells = [path.read_bytes() for path in frame["path"]]
    assert len(run(frame.assign(path=[cells[2], *cells[1:]])).manifest) == 20
    with pytest.raises(CalituneError, match="line 0: '' matches no file"):
        run(frame.assign(path=[None, *cells[1:]]))
    with pytest.raises(CalituneError, match="1 of the images cannot be read"):
        run(frame.assign(path=[b"text", *cells[1:]]))


def test_a_row_from_another_folder_changes_no_id(run, frame, put):
    before = run(frame, source="elsewhere").manifest
    more = pd.concat([frame, pd.DataFrame({"path": [put("../new/0.png")], "label": "cat"})])
    after = run(more, source="elsewhere").manifest
    assert before.keys() < after.keys()
    assert not [id for id in before if {before[id][1], after[id][1]} == {"train", "test"}]

    short = pd.DataFrame({"id": ["cat/0.png"], "new_label": ["dog"]})
    id = frame["path"][0].as_posix()
    assert run(frame, short, source="elsewhere").manifest[id][0] == "dog"
    assert run(more, short.assign(id=id), source="elsewhere").manifest[id][0] == "dog"
    with pytest.raises(CalituneError, match=r"no labelled image has the id 'cat/0\.png'"):
        run(more, short, source="elsewhere")


@pytest.mark.parametrize(
    ("cat", "dog"),
    [
        (["cat"], ["dog"]),
        (("cat",), "dog"),
        ([1, 0, 0], [0, 1, 0]),
        (np.array([1.0, 0.0]), np.array([0.0, 1.0])),
        ([True, False], [False, True]),
        ("[1. 0.]", "[0. 1.]"),
        ([0], [1]),
    ],
)
def test_lists_of_one_label_and_one_hot_vectors_are_single_label(run, frame, cat, dog):
    names = {} if "cat" in str(cat) else {"class_names": ["cat", "dog", "fox"]}
    assert run(frame.assign(label=[cat, dog] * 10), **names).manifest == run(frame).manifest


@pytest.mark.parametrize("task", ["auto", "multi"])
def test_multi_hot_vectors_are_multi_label(run, frame, task):
    result = run(frame.assign(label=[[1, 0, 1], [0, 1, 0]] * 10), task=task)
    assert [result.manifest[id][0] for id in ("cat/0.png", "dog/1.png")] == ["0|2", "1"]


def test_lists_of_class_numbers_are_no_vectors_and_soft_labels_are_refused(run, frame):
    assert run(frame.assign(label=[[0, 2], [1, 2]] * 10)).manifest["dog/1.png"][0] == "1|2"
    with pytest.raises(CalituneError, match=r"line 0: .* holds '0\.9'"):
        run(frame.assign(label=[[0.9, 0.1], [0, 1]] * 10))


def test_a_dataframe_with_other_column_names_lists_them_and_names_the_options(run, frame):
    with pytest.raises(CalituneError, match=r"are 'file', 'dx'\. data\.path_column .*label_column"):
        run(frame.set_axis(["file", "dx"], axis=1))


def test_a_name_too_long_for_any_file_gives_one_line(run, frame, source):
    frame.loc[0, "path"] = "x" * 300 + ".png"
    frame.to_csv(source / "t.csv", index=False)
    for data in [{"frame": frame}, {"table": "t.csv"}, {"source": "x" * 300}, {"table": "x" * 300}]:
        with pytest.raises(CalituneError, match="xxx") as error:
            run(**data)
        assert "\n" not in str(error.value)
