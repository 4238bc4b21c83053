"""Write the example images, so that a first run needs no data."""

from calitune.core import paths
from calitune.core.files import atomic
from calitune.core.workspace import Workspace
from calitune.dataset.public import write_digits
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    with atomic(workspace / paths.EXAMPLE) as folder:
        write_digits(folder)


if __name__ == "__main__":
    run_stage(main)
