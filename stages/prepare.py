"""Split the images, and decode them once into a store a split."""

import os
from pathlib import Path

from calitune.core import paths
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.prepare import prepare
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params) -> None:
    # Under DVC_ROOT, temporary and queued experiments share it. It is no output, which DVC deletes.
    cache = DecodedCache(Path(os.environ.get("DVC_ROOT", "")) / paths.DECODED)
    prepare(params.data, paths.PREPARED, corrections=paths.CORRECTIONS, cache=cache)


if __name__ == "__main__":
    run_stage(main)
