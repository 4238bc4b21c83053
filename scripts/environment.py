"""An environment of its own, in which the tests run on other versions than the pinned ones."""

import argparse
import os
import subprocess
import sys
import tomllib
import venv
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def install_and_test(folder: str, pip_arguments: Sequence[str]) -> None:
    """Install calitune with every extra, for the Python that runs this, and run pytest."""
    parser = argparse.ArgumentParser(description="Other arguments go to pytest.")
    parser.add_argument("--install-only", action="store_true")
    options, for_pytest = parser.parse_known_args()

    def python(*arguments: str) -> None:
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run([ROOT / folder / "bin/python", *arguments], cwd=ROOT, env=variables)
        if done.returncode:
            sys.exit(done.returncode)

    if not (ROOT / folder / "bin/pip").exists():
        venv.create(ROOT / folder, with_pip=True, symlinks=True)
    python("-m", "pip", "install", "--editable", f".[{','.join(EXTRAS)}]", *pip_arguments)
    if not options.install_only:
        python("-m", "pytest", *for_pytest)
