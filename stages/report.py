"""Write the offline report, and end the run with its answer."""

from calitune.bundle import INDEX, Bundle
from calitune.checks.stored import Audit, Diagnosis
from calitune.core import paths, progress
from calitune.core.card import Cost
from calitune.core.facts import AnyFacts
from calitune.core.files import write_text
from calitune.core.params import dotted
from calitune.core.records import read
from calitune.core.workspace import Workspace
from calitune.dataset.census import Census
from calitune.evaluation.stored import Evaluation
from calitune.network.overlays import Heatmaps
from calitune.pipeline.history import last_commit
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage
from calitune.reporting.page import Contents, render
from calitune.reporting.terminal import closing_text


def main(params: Params, workspace: Workspace) -> None:
    evaluation, held_out = Evaluation.load(workspace / paths.DETAILS), workspace.split("test")
    heatmaps = Heatmaps.load(workspace / paths.heatmaps(evaluation.bundled))
    sheet = workspace / paths.CONTACT_SHEET
    run = Contents(
        evaluation=evaluation,
        findings=read(list[AnyFacts], workspace / paths.FACTS),
        held_out=held_out,
        heatmaps=heatmaps.overlays(held_out.images),
        params=dotted(params.model_dump()),
        census=Census.load(workspace / paths.CENSUS),
        history=workspace.history(),
        diagnosis=Diagnosis.load(workspace / paths.DIAGNOSIS),
        costs={regime: Cost.load(workspace / paths.cost(regime)) for regime in paths.REGIMES},
        audit=Audit.load(workspace / paths.AUDIT),
        pool=workspace.pool().split,
        contact_sheet=sheet.read_bytes() if sheet.exists() else None,
        commit=last_commit(workspace),
        provenance=Bundle.load(workspace / paths.BUNDLE / INDEX).provenance,
    )
    write_text(workspace / paths.REPORT, render(run))
    progress.say(f"\n{closing_text(evaluation, run.findings)}")


if __name__ == "__main__":
    run_stage(main)
