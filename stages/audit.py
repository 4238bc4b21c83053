"""Rank the training and validation labels by how wrong they look."""

from calitune.checks.audit import audit_labels
from calitune.core import paths, progress
from calitune.core.outputs import Outputs
from calitune.core.tables import write_table
from calitune.core.workspace import Workspace
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    out_of_fold = Outputs.load(workspace / paths.OUT_OF_FOLD)
    suspects = workspace.as_shown(paths.SUSPECTS)
    audit, table = audit_labels(out_of_fold, suspects)

    audit.save(workspace / paths.AUDIT, exact=False)
    write_table(workspace / paths.SUSPECTS, [table])
    progress.say(f"{suspects} ranks {audit.rows:,} labels, the most suspect first.")


if __name__ == "__main__":
    run_stage(main)
