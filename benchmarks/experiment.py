"""What `dvc exp run -S finetune.base_lr=…` spends on all but training, against release 0.2.0."""

from pathlib import Path

from benchmarks.harness import Options, Project, last_release, show
from calitune.network.params import RESNET_18

SETTINGS = (f"model.backbone={RESNET_18}", "finetune.epochs=1")


def on_table(scratch: Path, options: Options) -> None:
    release = options.project(scratch / "then", *SETTINGS, code=last_release(scratch, "4ab5d0c"))
    projects = {"0.2.0": release, "this checkout": options.project(scratch / "now", *SETTINGS)}
    for project in projects.values():
        project.run("dvc", "repro")
        project.commit()
    before, after = (_not_training(name, project) for name, project in projects.items())
    detail = f"{after:.1f} s against {before:.1f} s"
    show("time that is not training, of the release's", after / before, detail, most=0.5)


def _not_training(name: str, project: Project) -> float:
    seconds = project.run("dvc", "exp", "run", "-S", "finetune.base_lr=0.00037").seconds
    training: float = project.json("models/finetune/cost.json")["seconds"]
    print(f"  {name}: {seconds:.1f} s, of which {training:.1f} s are training", flush=True)
    return seconds - training
