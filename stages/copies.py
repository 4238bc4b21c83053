"""Find resized or recompressed copies of one picture in two splits."""

from calitune.checks.copies import find_copies
from calitune.core import paths
from calitune.core.records import write
from calitune.core.workspace import Workspace
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    findings = find_copies(
        workspace.pool(),
        workspace.features("probe", "pool", mapped=True),
        workspace.split("test"),
        workspace.features("probe", "test", mapped=True),
    )
    write(workspace / paths.COPIES, findings)


if __name__ == "__main__":
    run_stage(main)
