"""calitune beside its peers, each pair measured in one run. docs/results.md has the figures."""

import os

from calitune.core.startup import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)  # here, since libraries read it when a module imports them
