"""Find resized or recompressed copies of one picture in two splits."""

from calitune.checks.copies import find_copies
from calitune.core import paths
from calitune.core.dataset import DatasetInfo
from calitune.core.outputs import load_features
from calitune.core.pool import Pool
from calitune.core.records import write
from calitune.core.split import Split
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params) -> None:
    pool = Pool.load(paths.store("train"), paths.store("val"), DatasetInfo.load(paths.DATASET))
    held_out = Split.load(paths.store("test"))
    pool_features = load_features(paths.features("probe", "pool"))
    held_out_features = load_features(paths.features("probe", "test"))
    write(paths.COPIES, find_copies(pool, pool_features, held_out, held_out_features))


if __name__ == "__main__":
    run_stage(main)
