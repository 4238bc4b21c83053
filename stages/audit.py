"""Rank the training and validation labels by how wrong they look."""

from calitune.checks.audit import audit_labels
from calitune.core import paths, progress
from calitune.core.outputs import Outputs
from calitune.core.tables import write_table
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params) -> None:
    audit, table = audit_labels(Outputs.load(paths.OUT_OF_FOLD), paths.SUSPECTS)
    audit.save(paths.AUDIT, exact=False)
    write_table(paths.SUSPECTS, [table])
    progress.say(f"{paths.SUSPECTS} ranks {audit.rows:,} labels, the most suspect first.")


if __name__ == "__main__":
    run_stage(main)
