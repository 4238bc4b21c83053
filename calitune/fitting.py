"""`calitune.fit`: the pipeline's own scripts, in the order of dvc.yaml, with no git and no DVC."""

import html
import math
import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from pydantic import JsonValue

from calitune.bundle import INDEX
from calitune.core import paths, progress
from calitune.core.callers import FitCaller, advising
from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import AnyFacts
from calitune.core.files import (
    ignore_itself,
    move_together,
    read_json,
    scratch_folder,
    sha256,
    write_json,
)
from calitune.core.params import dotted, with_values
from calitune.core.records import read
from calitune.core.tables import from_spreadsheet
from calitune.core.user_files import hide_from_git
from calitune.core.workspace import Workspace
from calitune.dataset.census import Census
from calitune.dataset.entries import by_key
from calitune.dataset.walk import EXCLUDED
from calitune.evaluation.stored import Evaluation
from calitune.pipeline.params import Params, parse_params
from calitune.pipeline.stage import main_of, stage_names
from calitune.planning.plan import Budget, make_plan
from calitune.prediction.predictor import Predictor
from calitune.project.defaults import choose_backbone, choose_size
from calitune.reporting.findings import Finding, as_lines, worded
from calitune.reporting.terminal import answer_text

AnyPath = str | os.PathLike[str]

RESULTS = (paths.BUNDLE, paths.SUSPECTS, paths.REPORT)  # what `out` gets, each under its own name
RECORD = ".calitune-fit.json"  # their digests, by which the next fit knows what it may replace


@dataclass(frozen=True)
class FitResult:
    """What `fit` made. It prints as a few lines; at the end of a notebook's cell, as the report."""

    summary: dict[str, JsonValue]  # as metrics/summary.json has it
    findings: list[Finding]
    params: dict[str, object]  # the caller's, with what fit chose: pass them to repeat the run
    bundle: Path
    report: Path
    predictor: Predictor
    answer: str = ""  # the few lines that the report opens with
    # Each validation and held-out image: `id`, `split`, `truth`, and what `predict` gives.
    predictions: pd.DataFrame = field(default_factory=pd.DataFrame, compare=False)

    def __repr__(self) -> str:
        return self.answer or f"FitResult(bundle={self.bundle!r}, report={self.report!r})"

    def _repr_html_(self) -> str:
        # In a frame of its own, so that the page's styles and the notebook's stay apart.
        page = html.escape(self.report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:50rem;border:0"></iframe>'


def fit(
    source: AnyPath | pd.DataFrame | None,
    out: AnyPath,
    params: Mapping[str, object] | None = None,
    *,
    corrections: AnyPath | pd.DataFrame | None = None,
    minutes: float | None = None,
    verbose: bool = False,
    unlabelled: AnyPath | None = None,
) -> FitResult:
    """Train, calibrate and judge a classifier, as `dvc repro` does in a project.

    `source` is a folder, an .npz file, or a DataFrame with the columns `path` and `label`. `out`
    gets bundle/, report.html and suspects.csv. `params` are changes to the defaults, such as
    {"finetune.epochs": 2}. `corrections` is a file or DataFrame like corrections.csv.
    `unlabelled` is a folder of images without labels; where `corrections` labels some of them,
    `source` may be None. With `minutes`, the image size and the epochs are chosen
    to fit that time, as by `calitune plan`. `verbose` prints what the pipeline would.
    """
    started = time.perf_counter()
    frame = source if isinstance(source, pd.DataFrame) else None
    table = _corrections(corrections)
    params = dict(params or {})
    changes = {key: _plain(value) for key, value in dotted(params).items()}
    if unlabelled is not None:
        changes["data.unlabelled"] = str(Path(unlabelled).expanduser())
    settings = _settings(source, changes)
    if minutes is not None and not (isinstance(minutes, Real) and 0 <= minutes < math.inf):
        raise CalituneError(f"minutes is {minutes!r}; it accepts a number from 0.")
    you = FitCaller(source, Path(out).expanduser(), changes, table)
    out = you.out.resolve()
    if frame is None and out.is_relative_to(Path(settings.data.source).resolve()):
        raise CalituneError(
            f"{you.out} is inside the source, where it would be taken for a class or for images. "
            "Name an out beside the source."
        )
    if settings.data.unlabelled and out.is_relative_to(Path(settings.data.unlabelled).resolve()):
        raise CalituneError(f"{you.out} is inside the unlabelled images. Name an out beside them.")
    _check_free(out)
    given = list(changes)
    backbone, notes = choose_backbone(settings, given)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    with advising(you):
        size, said = choose_size(settings, given, frame, table) if minutes is None else ({}, [])
    changes |= backbone | size  # in place, so that advice repeats the choice
    params, settings = params | backbone | size, _settings(source, changes)

    stream = sys.stdout if verbose else None
    with advising(you), progress.shown(stream), _scratch_in(out) as scratch:
        workspace = Workspace(scratch, is_project=False, frame=frame, corrections=table)
        progress.say("".join(said))
        if minutes is not None:
            plan = make_plan(settings, Budget(minutes, started, given=given), workspace)
            progress.say("\n".join(plan.reasons))
            changes |= plan.overrides  # in place, so that advice repeats the plan too
            params = changes
            settings = _settings(source, params)
        for stage in stage_names():
            main_of(stage)(settings, workspace)
        summary = read_json(workspace / paths.SUMMARY)
        findings = read(list[AnyFacts], workspace / paths.FACTS)
        answer = answer_text(Evaluation.load(workspace / paths.DETAILS), findings)
        about_data = _about_the_data(Census.load(workspace / paths.CENSUS))
        answer, messages = "\n".join([answer, *about_data, *said]), worded(findings)
        predictions = _read_predictions(workspace / paths.PREDICTIONS)
        kept = _publish(workspace, out)
    if kept:
        warnings.warn(kept, stacklevel=2)
    bundle, report = out / paths.BUNDLE.name, out / paths.REPORT.name
    return FitResult(
        summary, messages, params, bundle, report, Predictor(bundle), answer, predictions
    )


def _about_the_data(census: Census) -> list[str]:
    """The findings that `prepare` prints, and the files that it left out unasked."""
    lines = as_lines(census.findings).splitlines()
    for why, ids in by_key((file.reason, file.id) for file in census.skipped).items():
        if why != EXCLUDED:
            lines.append(f"Skipped {len(ids):,} ({why}): {abridge(ids, 5)}")
    return lines


def _read_predictions(path: Path) -> pd.DataFrame:
    """Ids and classes stay text, also those such as 007 and NA."""
    texts = dict.fromkeys(["id", "split", "truth", "path", "label"], from_spreadsheet)
    table = pd.read_csv(path, converters=texts, na_filter=False, encoding_errors="surrogateescape")
    return table.rename(columns=from_spreadsheet)


def _corrections(given: AnyPath | pd.DataFrame | None) -> Path | pd.DataFrame | None:
    if isinstance(given, pd.DataFrame):
        return given
    return Path(given) if given else None


def _plain(value: object) -> object:
    """A value as params.yaml would hold it. A caller may give a path, or `frame.columns`."""
    if isinstance(value, np.ndarray | pd.Index | pd.Series):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _settings(source: AnyPath | pd.DataFrame | None, changes: Mapping[str, object]) -> Params:
    plain = {"data.unlabelled": None, **changes}  # the default is a project's folder
    if source is None and plain["data.unlabelled"]:
        plain["data.source"] = plain["data.unlabelled"]
    elif isinstance(source, str | os.PathLike):
        plain["data.source"] = str(Path(source).expanduser())
    elif not isinstance(source, pd.DataFrame):
        raise CalituneError(
            f"fit takes a folder, an .npz file or a DataFrame, not a {type(source).__name__}."
        )
    return parse_params(with_values({}, plain))


def _check_free(out: Path) -> None:
    """Refuse an `out` in which anything but an earlier fit's results would be overwritten."""
    if out.exists() and not out.is_dir():
        raise CalituneError(f"{out} is a file; fit needs a folder to write into.")
    has_earlier_fit = (out / RECORD).is_file() or (out / paths.BUNDLE.name / INDEX).is_file()
    for path in (out / result.name for result in RESULTS):
        if path.is_symlink():
            raise CalituneError(f"{path} is a link, which fit does not replace. Name another out.")
        if path.exists() and not has_earlier_fit:
            raise CalituneError(f"{path} is from no earlier fit, so it is not overwritten.")


@contextmanager
def _scratch_in(out: Path) -> Iterator[Path]:
    """Lock `out`, and yield a scratch folder inside it, from which results can be renamed."""
    if not out.exists():
        out.mkdir(parents=True, exist_ok=True)
        ignore_itself(out)
    lock = FileLock(out / ".partial-fit.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise CalituneError(f"another fit is writing into {out}. Wait, or name another.") from None
    try:
        with scratch_folder(out) as scratch:
            yield scratch
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def _publish(workspace: Workspace, out: Path) -> str | None:
    """Replace the earlier results by the new ones. Any that the user has changed is moved aside.

    Every old file leaves before a new one comes, so not even a kill leaves a mixture.
    Returns what the caller should be told about files that were moved aside.
    """
    written = {result.name: _digests(workspace / result) for result in RESULTS}
    write_json(workspace / Path(RECORD), written)
    earlier = read_json(out / RECORD) if (out / RECORD).exists() else {}
    present = [name for name in reversed(written) if (out / name).exists()]
    changed = [name for name in present if _digests(out / name) != earlier.get(name)]

    aside = next(out / f"kept-{n}" for n in count(1) if not os.path.lexists(out / f"kept-{n}"))
    replaced = workspace / Path("replaced")
    leaving = [(out / n, (aside if n in changed else replaced) / n) for n in (*present, RECORD)]
    coming = [(workspace / result, out / result.name) for result in (Path(RECORD), *RESULTS)]
    hide_from_git(*(out / name for name in (*written, RECORD, aside.name)))
    move_together([*leaving, *coming])
    if not changed:
        return None
    return f"Moved {' and '.join(changed)} to {aside}, as fit cannot tell that it is its own work."


def _digests(path: Path) -> dict[str, str]:
    """The SHA-256 of a file, or of each file below a folder."""
    files = filter(Path.is_file, [path, *path.rglob("*")])
    return {file.relative_to(path).as_posix(): sha256(file) for file in files}
