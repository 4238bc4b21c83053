"""Look for the ways in which a fine-tune fails without an error."""

from calitune.checks.stored import Diagnosis
from calitune.core import paths, progress
from calitune.core.card import Epoch
from calitune.core.dataset import DatasetInfo
from calitune.core.pool import Pool
from calitune.core.records import read
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params) -> None:
    if not read(list[Epoch], paths.HISTORY):  # nothing was trained
        Diagnosis().save(paths.DIAGNOSIS)
        return
    # Only now, since torch takes seconds to import.
    from calitune.checks.diagnosis import diagnose
    from calitune.probe.probe import Trained

    pool = Pool.load(paths.store("train"), paths.store("val"), DatasetInfo.load(paths.DATASET))
    diagnosis = diagnose(Trained.load("probe"), Trained.load("finetune"), pool)
    diagnosis.save(paths.DIAGNOSIS)
    for finding in diagnosis.findings:
        progress.say(f"{finding.code}: {finding.message}")


if __name__ == "__main__":
    run_stage(main)
