"""Split the images, and decode them once into one array file per split."""

from calitune.core import paths
from calitune.core.workspace import Workspace
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.prepare import prepare
from calitune.dataset.sources.unlabelled import complete_own_folder
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    if workspace.is_project and params.data.unlabelled == paths.UNLABELLED.as_posix():
        complete_own_folder(workspace.original)
    decoded = workspace.between_runs(paths.DECODED)
    cache = DecodedCache(decoded) if decoded else None
    prepare(params.data, workspace / paths.PREPARED, workspace.frame, workspace.corrections, cache)


if __name__ == "__main__":
    run_stage(main)
