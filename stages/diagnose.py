"""Look for the ways in which a fine-tune fails without an error."""

from calitune.checks.diagnosis import Results, diagnose
from calitune.core import paths, progress
from calitune.core.workspace import Workspace
from calitune.finetune.stored import Changes
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    probe, tuned = Results.load(workspace, "probe"), Results.load(workspace, "finetune")
    diagnosis = diagnose(probe, tuned, Changes.load(workspace / paths.CHANGES), workspace.pool())

    diagnosis.save(workspace / paths.DIAGNOSIS)
    for finding in diagnosis.findings:
        progress.say(f"{finding.code}: {finding.message}")


if __name__ == "__main__":
    run_stage(main)
