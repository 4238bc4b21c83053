"""Run the benchmarks, one at a time. Leave the machine otherwise idle."""

import argparse
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Options
from benchmarks.subsets import SUBSETS, subset_table
from benchmarks.tables import digits, just_its_images
from benchmarks.training import RIVALS

ALONE = (
    "tricks",
    "temperature",
    "prepare",
    "inference",
    "familiarity_cost",
    "predict_memory",
    "serving",
    "related",
    "many_labels",
    "next_batch",
    "probe_head",
    "startup",
    "scale",
    "throughput",
)
ON_A_TABLE = (
    "training",
    "experiment",
    "few_labels",
    "several_labels",
    "int8",
    "budget",
    "self_training",
    "labelling",
)
NAMES = ALONE + ON_A_TABLE


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument(
        "--table",
        type=_table,
        help=f"for {', '.join(ON_A_TABLE)}: a path,label,split table, or one of "
        f"{', '.join(SUBSETS)}, which is downloaded; else the digits",
    )
    parser.add_argument("-S", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="for training")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=RIVALS, help="for training")
    parser.add_argument(
        "--scales",
        nargs="+",
        type=float,
        default=[0.7, 1, 1.4],
        help="for training: the peers' sizes, as multiples of calitune's",
    )
    parser.add_argument("--loops", nargs="+", type=float, default=[2, 6], help="for budget")
    parser.add_argument("--unit", type=_table, help="for budget: another table to time a loop on")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]}; there are {', '.join(NAMES)}")
    for name in given.names or NAMES:
        benchmark = import_module(f"benchmarks.{name}")
        print(f"{name}: {str(benchmark.__doc__).splitlines()[0]}", flush=True)
        with TemporaryDirectory() as folder:
            scratch = Path(folder)
            if name in ALONE:
                benchmark.main(scratch)
                continue
            table = just_its_images(given.table or digits(scratch / "digits"), scratch / "images")
            unit = (given.unit or table).resolve()
            chosen = given.seeds, given.rivals, given.scales, given.overrides
            options = Options(table, given.loops, unit, *chosen)
            benchmark.on_table(scratch, options)


def _table(name: str) -> Path:
    if name in SUBSETS:
        return subset_table(name)
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {name}")
    return Path(name)


if __name__ == "__main__":
    main()
