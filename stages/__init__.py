"""One script a stage of dvc.yaml: read parameters, call the library, write files."""

from calitune.core.errors import shorten_interrupts
from calitune.core.startup import start_lightly

start_lightly()
shorten_interrupts()
