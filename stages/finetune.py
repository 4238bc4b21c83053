"""Train the backbone too, starting from the probe, and diagnose the result."""

import os
from dataclasses import asdict
from pathlib import Path

from calitune.dataset.store import Store

from calitune.core import paths
from calitune.core.files import read_json, write_json
from calitune.core.stage import run_stage
from calitune.network.classifier import Classifier
from calitune.network.device import place, tune_process
from calitune.params.schema import Params
from calitune.training import processes
from calitune.training.checkpoint import checkpoint_in, fingerprint
from calitune.training.diagnosis import diagnose
from calitune.training.loop import finetune
from calitune.training.recipe import describe, resolve


@processes.joined()
def main(params: Params) -> None:
    tune_process(params.finetune.deterministic)
    inputs = [paths.store("train"), paths.store("val"), paths.model("probe")]
    train, val, probe = Store.open(inputs[0]), Store.open(inputs[1]), Classifier.load(inputs[2])
    validation = read_json(paths.PROBE_VALIDATION)
    recipe = resolve(params.finetune, probe, len(train), validation["flips"]["safe"])
    place(probe)
    if processes.is_first():
        print(describe(params.finetune, recipe, probe), flush=True)

    # DVC deletes a stage's outputs before it runs, so the checkpoint is none of them. Under
    # DVC_ROOT it also outlives the folder of a temporary or queued experiment.
    folder = Path(os.environ.get("DVC_ROOT", "")) / paths.CHECKPOINTS
    with checkpoint_in(folder, fingerprint(inputs, (recipe, params.seed))) as checkpoint:
        run = finetune(probe, recipe, train, val, params.seed, checkpoint)
        if not processes.is_first():
            return
        diagnosis = diagnose(probe, validation["mistakes"], run, recipe, val)
        for finding in diagnosis.findings:
            print(f"{finding.code}: {finding.message}")
        run.model.save(paths.model("finetune"))
        write_json(paths.HISTORY, run.history)
        write_json(paths.DIAGNOSIS, asdict(diagnosis), exact=True)
        write_json(paths.cost("finetune"), asdict(run.cost))


if __name__ == "__main__":
    run_stage(main)
