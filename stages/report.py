"""Write the offline report."""

from calitune.dataset.store import Store

from calitune.core import paths
from calitune.core.files import read_json, write_text
from calitune.core.stage import run_stage
from calitune.params.schema import Params
from calitune.reporting.page import Run, render


def main(params: Params) -> None:
    run = Run(
        details=read_json(paths.DETAILS),
        findings=read_json(paths.FINDINGS),
        census=read_json(paths.CENSUS),
        history=read_json(paths.HISTORY),
        diagnosis=read_json(paths.DIAGNOSIS),
        costs={regime: read_json(paths.cost(regime)) for regime in paths.REGIMES},
        params=params.model_dump(),
    )
    write_text(paths.REPORT, render(run, Store.open(paths.store("test"))))
    print(f"The report is {paths.REPORT}: open it in a browser.")


if __name__ == "__main__":
    run_stage(main)
