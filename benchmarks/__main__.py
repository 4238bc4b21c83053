"""Run the benchmarks, one at a time. Leave the machine otherwise idle."""

import argparse
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

NAMES = ("tricks", "temperature", "prepare", "inference", "training", "sweep", "scale")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument(
        "--table",
        action="append",
        default=[],
        type=Path,
        help="for `training`: a path,label,split table of images of one size; else the digits",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]}; there are {', '.join(NAMES)}")
    if missing := [table for table in options.table if not table.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    for name in options.names or NAMES:
        benchmark = import_module(f"benchmarks.{name}")
        print(f"{name}: {str(benchmark.__doc__).splitlines()[0]}", flush=True)
        with TemporaryDirectory() as scratch:
            if name == "training":
                benchmark.main(Path(scratch), [table.resolve() for table in options.table])
            else:
                benchmark.main(Path(scratch))


if __name__ == "__main__":
    main()
