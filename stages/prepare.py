"""Split the images, and decode them once into a store a split."""

from calitune.core import paths
from calitune.dataset.prepare import prepare
from calitune.params.schema import Params
from calitune.project.stage import run_stage


def main(params: Params) -> None:
    prepare(params.data, paths.PREPARED, corrections=paths.CORRECTIONS)


if __name__ == "__main__":
    run_stage(main)
