"""One script a stage of dvc.yaml: read parameters, call the library, write files."""

from calitune.core.errors import shorten_interrupts

shorten_interrupts()
