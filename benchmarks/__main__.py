"""Run the benchmarks, one at a time. Leave the machine otherwise idle."""

import argparse
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Options
from benchmarks.tables import digits, just_its_images

ALONE = (
    "tricks",
    "temperature",
    "prepare",
    "inference",
    "familiarity",
    "sweep",
    "scale",
    "predict_memory",
    "serving",
    "copies",
    "many_labels",
)
ON_A_TABLE = ("training", "few_labels", "several_labels", "int8", "budget")
NAMES = ALONE + ON_A_TABLE


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument(
        "--table",
        type=Path,
        help=f"for {', '.join(ON_A_TABLE)}: a path,label,split table; else the digits",
    )
    parser.add_argument("--loops", nargs="+", type=float, default=[2, 6], help="for budget")
    parser.add_argument("--unit", type=Path, help="for budget: another table to time a loop on")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]}; there are {', '.join(NAMES)}")
    if missing := [table for table in (given.table, given.unit) if table and not table.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    for name in given.names or NAMES:
        benchmark = import_module(f"benchmarks.{name}")
        print(f"{name}: {str(benchmark.__doc__).splitlines()[0]}", flush=True)
        with TemporaryDirectory() as folder:
            scratch = Path(folder)
            if name in ALONE:
                benchmark.main(scratch)
                continue
            table = just_its_images(given.table or digits(scratch / "digits"), scratch / "images")
            benchmark.on_table(
                scratch, Options(table, given.loops, (given.unit or table).resolve())
            )


if __name__ == "__main__":
    main()
