"""Look for the ways in which a fine-tune fails without an error."""

from calitune.core import paths, progress
from calitune.params.schema import Params
from calitune.project.stage import run_stage
from calitune.records.base import read
from calitune.records.dataset import DatasetInfo
from calitune.records.diagnosis import Diagnosis
from calitune.records.pool import Pool
from calitune.records.training import Epoch


def main(params: Params) -> None:
    if not read(list[Epoch], paths.HISTORY):  # nothing was trained
        Diagnosis().save(paths.DIAGNOSIS)
        return
    # Only now, since torch takes seconds to import.
    from calitune.advice.diagnosis import diagnose
    from calitune.training.trained import Trained

    pool = Pool.load(paths.store("train"), paths.store("val"), DatasetInfo.load(paths.DATASET))
    diagnosis = diagnose(Trained.load("probe"), Trained.load("finetune"), pool)
    diagnosis.save(paths.DIAGNOSIS)
    for finding in diagnosis.findings:
        progress.say(f"{finding.code}: {finding.message}")


if __name__ == "__main__":
    run_stage(main)
