"""The frame around every stage script."""

import filecmp
import sys
from collections.abc import Callable
from pathlib import Path

from calitune.core import paths, progress
from calitune.core.errors import plain_errors
from calitune.core.files import copy
from calitune.pipeline.params import load_params

PathOf = Callable[[str], Path]  # from a regime to its file or folder


def run_stage(main: Callable[..., None]) -> None:
    """Call `main(params, *arguments)`.

    All of params.yaml is checked, not the stage's part alone, so the first stage to run
    reports a bad value before anything trains.
    """
    with plain_errors(), progress.shown(sys.stdout):
        main(load_params(paths.PARAMS), *sys.argv[1:])


def reuse_probe(regime: str, source: PathOf, *results: PathOf) -> bool:
    """Copy the probe's `results` if the fine-tune's `source` is the probe's, and say if it was.

    It is after `finetune.epochs: 0`, and the same input would only give the same output again.
    """
    if regime == "probe" or not _same(source("probe"), source(regime)):
        return False
    copy_probe(*results)
    return True


def copy_probe(*results: PathOf) -> None:
    for result in results:
        copy(result("probe"), result("finetune"))


def _same(first: Path, second: Path) -> bool:
    if first.is_dir():
        return all(_same(file, second / file.name) for file in first.iterdir())
    return first.exists() and second.exists() and filecmp.cmp(first, second, shallow=False)
