"""Train the backbone too, starting from the probe."""

import os
from functools import partial
from pathlib import Path

from calitune.core import paths, progress
from calitune.params.schema import Params
from calitune.project.stage import copy_probe, run_stage
from calitune.records.base import write
from calitune.records.dataset import DatasetInfo
from calitune.records.pool import Pool
from calitune.records.training import Cost


def main(params: Params) -> None:
    if params.finetune.epochs == 0:
        keep_probe()
        return
    # Only now, since torch takes seconds to import.
    from calitune.training import processes
    from calitune.training.finetune import finetune
    from calitune.training.trained import Trained

    info = DatasetInfo.load(paths.DATASET)
    params.check_classes(info.classes, info.task_name)
    pool = Pool.load(paths.store("train"), paths.store("val"), info)
    # DVC deletes a stage's outputs before it runs, so the checkpoint is none of them. Under
    # DVC_ROOT it also outlives the folder of a temporary or queued experiment.
    checkpoints = Path(os.environ.get("DVC_ROOT", "")) / paths.CHECKPOINTS

    with processes.joined():
        probe = Trained.load("probe")
        tuned = finetune(probe, pool, params.finetune, params.seed, checkpoints)
        if not processes.is_first():
            return

    tuned.save("finetune")
    tuned.cost.save(paths.cost("finetune"), exact=False)
    write(paths.HISTORY, tuned.history, exact=False)


def keep_probe() -> None:
    """DVC has no optional stage, so the probe's files stand in for the fine-tune's."""
    if os.environ.get("RANK", "0") != "0":  # under torchrun, the first process alone writes
        return
    progress.say("finetune.epochs is 0, so the probe stays as it is.")
    copy_probe(
        paths.model, partial(paths.logits, split="val"), partial(paths.features, split="pool")
    )
    Cost().save(paths.cost("finetune"))
    write(paths.HISTORY, [])


if __name__ == "__main__":
    run_stage(main)
