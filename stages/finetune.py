"""Train the backbone too, starting from the probe."""

import os
from functools import partial
from pathlib import Path

from calitune.core import paths, progress
from calitune.core.card import Cost
from calitune.core.dataset import DatasetInfo
from calitune.core.pool import Pool
from calitune.core.records import write
from calitune.pipeline.params import Params
from calitune.pipeline.stage import copy_probe, run_stage


def main(params: Params) -> None:
    if params.finetune.epochs == 0:
        keep_probe()
        return
    # Only now, since torch takes seconds to import.
    from calitune.finetune import processes
    from calitune.finetune.run import finetune
    from calitune.probe.probe import Trained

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
