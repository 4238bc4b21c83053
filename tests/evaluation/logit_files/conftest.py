import numpy as np
import pytest


@pytest.fixture
def save(tmp_path):
    def write(content, name="val"):
        if isinstance(content, dict):
            np.savez(tmp_path / name, **content)
            return tmp_path / f"{name}.npz"
        (tmp_path / f"{name}.csv").write_text(content, encoding="utf-8")
        return tmp_path / f"{name}.csv"

    return write
