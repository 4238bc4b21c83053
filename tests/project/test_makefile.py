"""`make install` with a Python that is too old."""

import os
import shutil
import subprocess
import sys

import pytest

from calitune.core import paths

# It runs the code that it is given as Python 3.9 would report itself.
OLD_PYTHON = f"""#!/bin/sh
exec "{sys.executable}" -c "import sys; sys.version_info = (3, 9, 6); $2"
"""


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("pythons", [["old/python3"], ["old/python3", ".venv/bin/python"]])
def test_it_says_so_and_leaves_no_environment(tmp_path, monkeypatch, pythons):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(paths.TEMPLATE / name, tmp_path)
    for name in pythons:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(OLD_PYTHON)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "old"), prepend=os.pathsep)
    done = subprocess.run(["make", "run", "PYTHON=python3"], cwd=tmp_path, capture_output=True)
    assert done.returncode and b"needs Python 3.11 or newer" in done.stderr
    assert not (tmp_path / ".venv").exists()
