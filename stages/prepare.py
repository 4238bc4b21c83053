"""Split the images, and decode them once into one array file per split."""

from calitune.core import paths, progress
from calitune.core.workspace import Workspace
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.prepare import prepare
from calitune.pipeline.history import missing_images
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage, show


def main(params: Params, workspace: Workspace) -> None:
    decoded = workspace.between_runs(paths.DECODED)
    cache = DecodedCache(decoded) if decoded else None
    folder = workspace / paths.PREPARED
    prepared = prepare(params.data, folder, workspace.frame, workspace.corrections, cache)

    show(prepared.census.findings)
    progress.say(missing_images(workspace))


if __name__ == "__main__":
    run_stage(main)
