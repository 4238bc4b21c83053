"""Write the offline report."""

from calitune.checks.stored import Audit, Diagnosis
from calitune.core import paths, progress
from calitune.core.card import Cost, Epoch
from calitune.core.files import write_text
from calitune.core.records import Finding, read
from calitune.core.split import Split
from calitune.dataset.census import Census
from calitune.evaluation.stored import Evaluation
from calitune.network.overlays import Heatmaps
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage
from calitune.reporting.page import Run, render


def main(params: Params) -> None:
    evaluation, held_out = Evaluation.load(paths.DETAILS), Split.load(paths.store("test"))
    heatmaps = Heatmaps.load(paths.heatmaps(evaluation.chosen))
    shown = evaluation.shipped.mistakes if evaluation.shipped else None
    run = Run(
        evaluation=evaluation,
        findings=read(list[Finding], paths.FINDINGS),
        held_out=held_out,
        heatmaps=heatmaps.overlays(held_out.images, shown.row, shown.predicted) if shown else {},
        params=params,
        census=Census.load(paths.CENSUS),
        history=read(list[Epoch], paths.HISTORY),
        diagnosis=Diagnosis.load(paths.DIAGNOSIS),
        costs={regime: Cost.load(paths.cost(regime)) for regime in paths.REGIMES},
        audit=Audit.load(paths.AUDIT),
        pool=Split.join(Split.load(paths.store("train")), Split.load(paths.store("val"))),
        contact_sheet=paths.CONTACT_SHEET.read_bytes() if paths.CONTACT_SHEET.exists() else None,
    )
    write_text(paths.REPORT, render(run))
    progress.say(f"The report is {paths.REPORT}: open it in a browser.")


if __name__ == "__main__":
    run_stage(main)
