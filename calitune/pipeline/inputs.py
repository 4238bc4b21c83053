"""Noticing that a stage's inputs changed while it ran.

DVC hashes a stage's parameters and dependencies after the stage has ended. It would record a change
that came meanwhile as used, and its run cache would later restore the wrong result for it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calitune.core import paths
from calitune.core.errors import CalituneError, abridge
from calitune.core.files import sha256
from calitune.core.params import dotted
from calitune.dataset.walk import walk
from calitune.pipeline.params import Params, load_params, read_yaml

LARGEST_HASHED = 2**24  # bytes
TEXT = (".py", ".html", ".css", ".js", ".md", ".txt", ".csv", ".tsv", ".json", ".jsonl")


@contextmanager
def unchanged_inputs(stage: str, params: Params) -> Iterator[None]:
    """Fail after the block if what dvc.yaml lists for `stage` is no longer as it was before."""
    listed = {}
    with suppress(OSError, ValueError, KeyError):  # a script may be run without DVC
        listed = read_yaml(paths.PIPELINE.read_bytes())["stages"][stage]

    def state(params: Params) -> dict[str, object]:
        values = dotted(params.model_dump())
        sections = listed.get("params", [])
        whole_file = any(isinstance(each, dict) and str(paths.PARAMS) in each for each in sections)
        read = {k: v for k, v in values.items() if whole_file or k.partition(".")[0] in sections}
        names = (
            re.sub(r"\$\{(.+?)\}", lambda key: str(values.get(key[1])), name)
            for name in listed.get("deps", [])
        )
        return read | {name: _state_of(Path(name)) for name in names}

    before = state(params)
    yield
    after = state(load_params(paths.PARAMS))
    if changed := [name for name in before if before[name] != after.get(name)]:
        raise CalituneError(
            f"{abridge(changed, 5)} changed while {stage} ran, so its result is not recorded. Run "
            "the command again."
        )


def _state_of(path: Path) -> dict[str, object]:
    """Text is known by its content, since git rewrites it when DVC queues an experiment. Other
    files are known by their size and time, so that no image is read.
    """
    state: dict[str, object] = {}
    for name, file in walk(path) if path.is_dir() else [("", path)]:
        with suppress(OSError):
            status = file.stat()
            is_text = file.suffix.lower() in TEXT and status.st_size <= LARGEST_HASHED
            state[name] = sha256(file) if is_text else (status.st_size, status.st_mtime_ns)
    return state
