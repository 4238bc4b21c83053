"""Find resized or recompressed copies of one picture in two splits."""

from calitune.advice.copies import find_copies
from calitune.core import paths
from calitune.params.schema import Params
from calitune.project.stage import run_stage
from calitune.records.base import write
from calitune.records.dataset import DatasetInfo
from calitune.records.features import load_features
from calitune.records.pool import Pool
from calitune.records.split import Split


def main(params: Params) -> None:
    pool = Pool.load(paths.store("train"), paths.store("val"), DatasetInfo.load(paths.DATASET))
    held_out = Split.load(paths.store("test"))
    pool_features = load_features(paths.features("probe", "pool"))
    held_out_features = load_features(paths.features("probe", "test"))
    write(paths.COPIES, find_copies(pool, pool_features, held_out, held_out_features))


if __name__ == "__main__":
    run_stage(main)
