"""Run the tests on the newest libraries that resolve, which is what a user's `pip install` gets.

    python3.14 -m scripts.newest_versions [--install-only] [PYTEST ARGUMENTS]

Start it with the newest Python, since that has the newest libraries.
"""

import sys

from scripts.environment import install_and_test

if __name__ == "__main__":
    folder = ".venv-newest-{}.{}".format(*sys.version_info)
    install_and_test(folder, ["--upgrade", "--upgrade-strategy", "eager"])
