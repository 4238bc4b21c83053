"""Run the tests on the lowest versions that pyproject.toml allows, in an environment of their own.

    python3 -m scripts.lowest_versions [--install-only] [PYTEST ARGUMENTS]

Only what calitune asks for directly is held down. What those packages need is the newest that fits.
"""

import re
import sys

from scripts.environment import EXTRAS, PROJECT, install_and_test

LOWER_BOUND = re.compile(r"([\w.-]+)>=([\d.]+)")


def lowest(requirement: str) -> str:
    bound = LOWER_BOUND.match(requirement)
    if not bound:
        sys.exit(f"error: {requirement} has no lower bound in pyproject.toml.")
    return f"{bound[1]}=={bound[2]}"


if __name__ == "__main__":
    optional = [item for name, items in EXTRAS.items() if name != "dev" for item in items]
    install_and_test(".venv-lowest", [lowest(each) for each in PROJECT["dependencies"] + optional])
