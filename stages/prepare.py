"""Split the images, and decode them once into a store a split."""

from dataclasses import asdict

from calitune.core import paths
from calitune.core.files import write_json
from calitune.core.stage import run_stage
from calitune.dataset.census import describe, write_manifest
from calitune.dataset.entries import SPLITS
from calitune.dataset.prepare import prepare
from calitune.params.schema import Params


def main(params: Params) -> None:
    with prepare(params.data, paths.PREPARED) as prepared:
        for split in SPLITS:
            prepared.write_store(split, paths.store(split))
    write_manifest(paths.MANIFEST, prepared.entries)
    prepared.info.save(paths.DATASET)
    write_json(paths.CENSUS, asdict(prepared.census))
    print(describe(prepared.census, prepared.choices))


if __name__ == "__main__":
    run_stage(main)
