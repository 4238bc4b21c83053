"""The runs that a project's experiments and commits hold, read from git and DVC's local cache."""

import json
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any, Literal

import pandas as pd
from dvc.api import DVCFileSystem
from dvc.exceptions import DvcException
from dvc.repo import Repo

from calitune.core import git, paths
from calitune.core.callers import Caller
from calitune.core.card import Cost
from calitune.core.errors import CalituneError, reason
from calitune.core.files import read_json, scratch_folder
from calitune.core.outputs import Outputs
from calitune.core.params import dotted
from calitune.core.records import Record, parse
from calitune.decisions.stored import Calibration
from calitune.evaluation import ranking
from calitune.evaluation.stored import ShippedFigures, Training
from calitune.migrations import bundles, runs
from calitune.pipeline.params import read_yaml

BASELINE = "HEAD"
WORKSPACE = "workspace"

State = Literal["commit", "workspace", "success", "queued", "running", "failed"]
Fetch = Callable[[Path], Path]

CUT_OFF = "its run did not finish, so its metrics are those of an earlier one: run `dvc repro`"
UNFINISHED = {
    "queued": "it is still queued: `dvc exp run --run-all` runs it",
    "running": "it is still running",
    "failed": "it failed: `dvc queue logs {name}` shows why",
}


@dataclass(frozen=True)
class Revision:
    name: str
    rev: str | None  # as DVC is asked for it; None is the workspace
    state: State  # the last four are DVC's, of an experiment


class HeldOutSet(Record):
    digest: str | None = None


class RegimeScores(Record):
    accuracy: float
    nll_after: float


class Regime(Record):
    val: RegimeScores | None = None


class Summary(Record):
    """What `compare` reads of metrics/summary.json."""

    bundled: str
    shipped: dict[Literal["val", "test"], ShippedFigures]
    held_out: HeldOutSet = HeldOutSet()
    finetune: Regime | None = None
    model: str | None = None


@dataclass(frozen=True)
class StoredRun:
    """As much as could be read. Where `val` is None, `problem` says why."""

    revision: Revision
    params: dict[str, object] = field(default_factory=dict)  # by dotted name
    summary: Summary | None = None
    training: Training = field(default_factory=Training)
    scored_as: str = ""  # the task, with the number of labels that a multi-label NLL is a mean of
    val: pd.DataFrame | None = None  # as `ranking.judged_images` gives it
    pictures: set[str] | None = None  # of every labelled image, where the run recorded them
    seconds: dict[str, float] = field(default_factory=dict)  # of training, by regime
    problem: str | None = None
    is_stale: bool = False  # params.yaml was edited after the run

    @property
    def used(self) -> dict[str, object]:
        """The parameters, with each `auto` as the run resolved it, where it recorded that."""
        resolved = self.training.used
        return {k: resolved.get(k, v) if v == "auto" else v for k, v in self.params.items()}


def read_runs(folder: Path, names: Sequence[str]) -> list[StoredRun]:
    """The baseline, then those named. Without names, all experiments of the current commit."""
    if not (folder / paths.PARAMS).is_file() or not git.in_repository(folder):
        raise CalituneError("there is no project here: run this in a project's folder.")
    if _commit(folder, BASELINE) is None:
        raise CalituneError("the project has no commit yet. Run `dvc repro`, and commit.")
    experiments = _experiments(folder)
    wanted = dict.fromkeys([BASELINE, *(names or experiments)])
    revisions = [_resolve(folder, name, experiments) for name in wanted]
    return [_read(folder, each) for each in revisions]


def command_to_apply(folder: Path, run: StoredRun) -> str | None:
    """The command that brings the run into the workspace; None where it is there already.

    `dvc exp apply` and `git stash` would take new images and answers away. So the run's parameters
    are set again, and DVC's run cache restores what they gave.
    """
    revision = run.revision
    if revision.state == "commit" and revision.rev != _commit(folder, BASELINE):
        return f"git checkout {quote(revision.name)} && dvc checkout"  # both refuse to lose a file
    now = _read(folder, Revision(WORKSPACE, None, "workspace"))
    typed = dotted(read_yaml((folder / paths.PARAMS).read_bytes()) or {})
    if changes := {k: v for k, v in run.params.items() if k in typed and typed[k] != v}:
        return Caller().trying(changes)
    return None if now.params == run.params and not now.problem else "dvc repro"


def _commit(folder: Path, name: str) -> str | None:
    command = ("git", "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    return git.run(folder, *command).strip() if git.succeeds(folder, *command) else None


def _experiments(folder: Path) -> dict[str, Revision]:
    """Those of the current commit, oldest first. A finished one hides a failed one of its name."""
    *_, head = json.loads(git.run(folder, sys.executable, "-m", "dvc", "exp", "show", "--json"))
    found = {}
    for experiment in reversed(head["experiments"] or []):
        rev = experiment["revs"][0]["rev"]
        state = (experiment["executor"] or {"state": "success"})["state"]
        name = experiment["name"] or rev[:7]
        found[name] = Revision(name, None if rev == WORKSPACE else rev, state)
    return found


def _resolve(folder: Path, name: str, experiments: Mapping[str, Revision]) -> Revision:
    if name == WORKSPACE:
        return Revision(name, None, "workspace")
    if name in experiments:
        return experiments[name]
    commit = _commit(folder, name)
    if commit is None:
        # DVC keeps an experiment under its commit, so this finds those of other commits.
        listed = git.run(folder, "git", "for-each-ref", "--format=%(refname)", "refs/exps")
        refs = [ref for ref in listed.split() if ref.split("/", 4)[4:] == [name]]
        if len(refs) != 1:
            fault = "names experiments of several commits" if refs else "is no experiment or commit"
            raise CalituneError(f"{name!r} {fault}. `dvc exp list -A` lists the experiments.")
        return Revision(name, _commit(folder, refs[0]), "success")
    for experiment in experiments.values():
        if experiment.rev == commit:
            return replace(experiment, name=name)
    return Revision(name, commit, "commit")


def _read(folder: Path, revision: Revision) -> StoredRun:
    with scratch_folder() as scratch, _reader(folder, revision, scratch) as fetch:
        run = StoredRun(revision)
        try:
            run = replace(run, params=dotted(read_yaml(fetch(paths.PARAMS).read_bytes()) or {}))
            if revision.state in UNFINISHED:
                problem = UNFINISHED[revision.state].format(name=quote(revision.name))
                return replace(run, problem=problem)
            run = _with_metrics(run, fetch)
            return run if run.problem else _with_logits(run, fetch)
        except FileNotFoundError:
            if run.is_stale and revision.rev is None:  # DVC deletes a stage's outputs first
                return replace(run, summary=None, problem=CUT_OFF)
            return replace(run, problem=_missing(run))
        except (ValueError, KeyError, TypeError, DvcException) as error:
            fault = reason(error).replace(f"{scratch}{os.sep}", "")
            return replace(run, problem=f"it cannot be read: {fault}")


@contextmanager
def _reader(folder: Path, revision: Revision, scratch: Path) -> Iterator[Fetch]:
    """Yield a function that copies one of the revision's files to `scratch`."""
    root = git.run(folder, "git", "rev-parse", "--show-toplevel").removesuffix("\n")
    prefix = git.run(folder, "git", "rev-parse", "--show-prefix").removesuffix("\n")
    # DVC turns to the default remote for what its cache lacks, so that becomes a folder of ours.
    offline = {"core": {"remote": "offline"}, "remote": {"offline": {"url": str(scratch)}}}
    files = DVCFileSystem(
        root,
        rev=revision.rev,
        config=offline,
        subrepos=True,  # the project may be in a subfolder of the repository
        repo_factory=partial(Repo, config=offline),
    )

    def fetch(path: Path) -> Path:
        if revision.rev is None:  # DVC would stand in for a deleted file with its cached copy
            return (folder / path).resolve(strict=True)
        copy = scratch / path
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(files.read_bytes(f"/{prefix}{path.as_posix()}"))
        return copy

    with closing(files):
        yield fetch


def _with_metrics(run: StoredRun, fetch: Fetch) -> StoredRun:
    """The parameters become those in dvc.lock, which are the ones that the stages ran with."""
    used: dict[str, object] = {}
    stages = read_yaml(fetch(paths.LOCK).read_bytes()).get("stages", {}).values()
    if _is_unfinished(stages):
        return replace(run, problem=CUT_OFF)
    for stage in stages:
        used = dotted(stage.get("params", {}).get(paths.PARAMS.name, {})) | used
    details = read_json(fetch(paths.DETAILS))
    summary = runs.summary(read_json(fetch(paths.SUMMARY)), details)
    is_multi = details.get("task_name") == "multi"
    return replace(
        run,
        params=run.params | used,
        is_stale=any(used.get(name, value) != value for name, value in run.params.items()),
        summary=parse(Summary, summary, paths.SUMMARY),
        training=parse(Training, details.get("training", {}), paths.DETAILS),
        scored_as=f"multi, with {len(details['classes'])} labels" if is_multi else "single",
    )


def _is_unfinished(stages: Collection[Any]) -> bool:
    """Whether dvc.lock shows that an input of the metrics was made again after them."""
    built = {out["path"]: out.get("md5") for stage in stages for out in stage.get("outs", [])}
    needed: set[str] = set()
    waiting = {paths.SUMMARY.as_posix()}
    while waiting := waiting - needed:
        needed |= waiting
        makers = [s for s in stages if any(out["path"] in waiting for out in s.get("outs", []))]
        used = [each for stage in makers for each in stage.get("deps", []) if each["path"] in built]
        if any(built[each["path"]] != each.get("md5") for each in used):
            return True
        waiting = {each["path"] for each in used}
    return False


def _with_logits(run: StoredRun, fetch: Fetch) -> StoredRun:
    """Git has each validation image's results. The ids and costs are in DVC's cache, if here."""
    assert run.summary is not None
    regime, recorded = run.summary.bundled, run.summary.shipped["val"].nll_after
    with suppress(FileNotFoundError):
        seconds = {each: Cost.load(fetch(paths.cost(each))).seconds for each in paths.REGIMES}
        run = replace(run, seconds=seconds)
    judged = None
    with suppress(FileNotFoundError):
        images = ranking.read_images(fetch(paths.IMAGES))
        run, judged = (
            replace(run, pictures=set(images["picture"])),
            images[images["split"] == "val"],
        )
    try:
        val = Outputs.load(fetch(paths.logits(regime, "val")), runs.logits)
        calibration = Calibration.load(fetch(paths.calibration(regime)), bundles.calibration)
    except FileNotFoundError:
        if judged is None or (run.is_stale and run.revision.rev is None):  # perhaps cut off
            raise
    else:
        of_logits = ranking.judged_images(calibration, val).assign(id=val.ids)
        ids = dict(zip(of_logits["picture"], val.ids, strict=True))
        judged = of_logits if judged is None else judged.assign(id=judged["picture"].map(ids))
    if recorded is None or not math.isclose(recorded, judged["nll"].mean(), abs_tol=1e-4):
        return replace(run, problem="its metrics are not those of its logits: run `dvc repro`")
    return replace(run, val=judged)


def _missing(run: StoredRun) -> str:
    name, state = quote(run.revision.name), run.revision.state
    if run.summary is None:
        advice = ": run `dvc repro`" if state == "workspace" else ""
        if run.revision.name == BASELINE:
            advice = ": run `dvc repro`, and commit dvc.lock and metrics/"
        return f"it has no results{advice}"
    if state == "success":
        command = f"`dvc exp pull origin {name}` (`dvc pull` fetches only the workspace's)"
    elif run.revision.name in (BASELINE, WORKSPACE):
        command = "`dvc pull`"
    else:
        command = "`dvc pull --all-commits`"
    return f"its logits are not in DVC's cache. Fetch them with {command}"
