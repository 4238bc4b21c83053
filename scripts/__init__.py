"""Tools for those who maintain calitune."""

import os

from calitune.core.startup import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)  # here, since libraries read it when a module imports them
