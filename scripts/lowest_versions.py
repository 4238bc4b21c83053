"""Run the tests on the lowest versions that pyproject.toml allows, in an environment of their own.

    python3 scripts/lowest_versions.py [--install-only] [PYTEST ARGUMENTS]

Only what calitune asks for directly is held down. What those packages need is the newest that fits.
"""

import argparse
import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv-lowest"
LOWER_BOUND = re.compile(r"([\w.-]+)>=([\d.]+)")


def lowest(requirement: str) -> str:
    bound = LOWER_BOUND.match(requirement)
    if not bound:
        sys.exit(f"error: {requirement} has no lower bound in pyproject.toml.")
    return f"{bound[1]}=={bound[2]}"


def python(*arguments: str) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([ENVIRONMENT / "bin/python", *arguments], cwd=ROOT, env=variables)
    if done.returncode:
        sys.exit(done.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description="Other arguments go to pytest.")
    parser.add_argument("--install-only", action="store_true")
    options, for_pytest = parser.parse_known_args()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    optional = [item for name, items in extras.items() if name != "dev" for item in items]
    pins = [lowest(requirement) for requirement in project["dependencies"] + optional]

    if not (ENVIRONMENT / "bin/pip").exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    python("-m", "pip", "install", "--editable", f".[{','.join(extras)}]", *pins)
    if not options.install_only:
        python("-m", "pytest", *for_pytest)


if __name__ == "__main__":
    main()
