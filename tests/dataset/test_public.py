import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from calitune.cli.projects import fetch
from calitune.core.errors import CalituneError
from calitune.dataset.public import write_class_folders


def test_fetch_writes_every_digit_under_its_class(tmp_path):
    fetch("digits", tmp_path / "digits")
    digits = load_digits()
    files = sorted((tmp_path / "digits").glob("*/*.png"), key=lambda path: path.name)
    assert [int(path.parent.name) for path in files] == digits.target.tolist()
    with Image.open(files[5]) as picture:
        assert np.array_equal(np.rint(np.asarray(picture) / 255 * 16), digits.images[5])


def test_fetch_overwrites_nothing(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    for target in [tmp_path, tmp_path / "mine.txt"]:
        with pytest.raises(CalituneError, match="overwrites nothing"):
            fetch("digits", target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_pictures_and_files_are_written_without_loss(put, tmp_path):
    """torchvision gives CIFAR-10 as pictures, and EuroSAT as the names of JPEG files."""
    file = put("River_1.jpg")
    with Image.open(file) as picture:
        write_class_folders(tmp_path / "out", ["ship", "River"], [(picture, 0), (str(file), 1)])
        with Image.open(tmp_path / "out/ship/00000.png") as written:
            assert written.tobytes() == picture.tobytes()
    assert (tmp_path / "out/River/River_1.jpg").read_bytes() == file.read_bytes()
