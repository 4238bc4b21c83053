"""`calitune.fit`: the pipeline's calls, one after another, with no git and no DVC."""

import html
import math
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from pydantic import JsonValue

from calitune.calibration.bundle import INDEX, unfamiliar_in, write_bundle
from calitune.calibration.fitting import fit_calibration
from calitune.calibration.stored import better_regime
from calitune.checks.audit import audit_labels
from calitune.checks.copies import find_copies
from calitune.checks.diagnosis import diagnose
from calitune.checks.stored import Diagnosis
from calitune.core import paths, progress
from calitune.core.errors import CalituneError
from calitune.core.files import write_text
from calitune.core.params import with_values
from calitune.core.pool import Pool
from calitune.core.records import Finding
from calitune.core.tables import write_table
from calitune.dataset.prepare import Prepared, prepare
from calitune.evaluation.run import evaluate_run
from calitune.finetune.run import Finetuned, finetune
from calitune.network.classifier import Classifier
from calitune.network.heatmaps import of_worst_mistakes
from calitune.network.inference import apply_model
from calitune.pipeline.params import Params, parse_params
from calitune.planning.budget import Budget, plan_within
from calitune.prediction.predictor import Predictor
from calitune.probe.probe import Probe, train_probe
from calitune.reporting import metrics
from calitune.reporting.page import Run, render
from calitune.reporting.terminal import run_text

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class FitResult:
    """What `fit` made. As the last line of a notebook's cell, it shows the report."""

    summary: dict[str, JsonValue]  # as metrics/summary.json has it
    findings: list[Finding]
    params: dict[str, object]  # the caller's and the plan's: pass them again to repeat the run
    bundle: Path
    report: Path
    predictor: Predictor = field(repr=False)

    def _repr_html_(self) -> str:
        # In a frame of its own, so that the page's styles and the notebook's stay apart.
        page = html.escape(self.report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:50rem;border:0"></iframe>'


def fit(
    source: AnyPath | pd.DataFrame,
    out: AnyPath,
    params: Mapping[str, object] | None = None,
    *,
    corrections: AnyPath | None = None,
    minutes: float | None = None,
    verbose: bool = False,
) -> FitResult:
    """Train, calibrate and judge a classifier, as `dvc repro` does in a project.

    `source` is a folder, an .npz file, or a DataFrame with the columns `path` and `label`. `out`
    gets bundle/, report.html and suspects.csv. `params` are changes to the defaults, such as
    {"finetune.epochs": 2}. `corrections` is a table like a project's corrections.csv. With
    `minutes`, the backbone, the image size and the epochs are chosen to fit that time, as by
    `calitune plan`. `verbose` prints what the pipeline would.
    """
    started = time.perf_counter()
    frame = source if isinstance(source, pd.DataFrame) else None
    params = dict(params or {})
    settings = _settings(source, params)
    if minutes is not None and not (isinstance(minutes, Real) and 0 <= minutes < math.inf):
        raise CalituneError(f"minutes is {minutes!r}; it accepts a number from 0.")
    out = Path(out).expanduser().resolve()
    _check_free(out)
    out.mkdir(parents=True, exist_ok=True)
    with (
        progress.shown(sys.stdout if verbose else None),
        TemporaryDirectory(dir=out, prefix=".partial-", ignore_cleanup_errors=True) as scratch,
    ):
        table = Path(corrections) if corrections else None
        if minutes is not None:
            plan = plan_within(Budget(minutes, started, given=params), settings, frame, table)
            progress.say("\n".join(plan.reasons))
            params |= plan.overrides
            settings = _settings(source, params)
        prepared = prepare(settings.data, Path(scratch, "prepared"), frame, table)
        settings.check_classes(prepared.info.classes, prepared.info.task_name)
        run = _run(settings, prepared, out, Path(scratch))
        write_text(out / paths.REPORT.name, render(run))
        progress.say(run_text(run.evaluation, run.findings))
    bundle, summary = out / paths.BUNDLE.name, metrics.summary(run.evaluation)
    report = out / paths.REPORT.name
    return FitResult(summary, [*run.findings], params, bundle, report, Predictor(bundle))


def _settings(source: AnyPath | pd.DataFrame, changes: Mapping[str, object]) -> Params:
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in changes.items()}
    if isinstance(source, str | os.PathLike):
        plain["data.source"] = str(Path(source).expanduser())
    elif not isinstance(source, pd.DataFrame):
        raise CalituneError(
            f"fit takes a folder, an .npz file or a DataFrame, not a {type(source).__name__}."
        )
    return parse_params(with_values({}, plain))


def _check_free(out: Path) -> None:
    """An earlier fit's results are replaced. Anything else of the same name is the user's."""
    if out.exists() and not out.is_dir():
        raise CalituneError(f"{out} is a file; fit needs a folder to write into.")
    ours = [out / path.name for path in (paths.BUNDLE, paths.REPORT, paths.SUSPECTS)]
    taken = [path for path in ours if path.exists()]
    if taken and not (out / paths.BUNDLE.name / INDEX).is_file():
        raise CalituneError(f"{taken[0]} is from no earlier fit, so it is not overwritten.")


def _train(params: Params, prepared: Prepared, pool: Pool) -> tuple[Probe, Finetuned | None]:
    blank = Classifier.create(params.model, prepared.info, params.seed).place()
    probe = train_probe(blank, pool, params.model.features)
    if params.finetune.epochs == 0:
        return probe, None
    return probe, finetune(probe, pool, params.finetune, params.seed)


def _run(params: Params, prepared: Prepared, out: Path, scratch: Path) -> Run:
    """The stages after `prepare`."""
    info, held_out = prepared.info, prepared.test
    pool = Pool.of(prepared.train, prepared.val, cross_validate=info.folds > 0)
    probe, tuned = _train(params, prepared, pool)
    trained: dict[str, Probe | Finetuned] = {"probe": probe}
    if tuned:
        trained["finetune"] = tuned
    diagnosis = diagnose(probe, tuned, pool) if tuned else Diagnosis()

    val, test, test_features, calibrations = {}, {}, {}, {}
    for name, regime in trained.items():
        val[name] = regime.val
        test[name], test_features[name] = apply_model(regime.model, held_out)
        calibrations[name] = fit_calibration(regime.val, params.decision, name)
    if not tuned:  # as in a project, the probe stands in for a fine-tune of no epochs
        for results in (val, test, calibrations):
            results["finetune"] = results["probe"]  # type: ignore[assignment]

    best = better_regime(calibrations)
    bundle, saved, model = out / paths.BUNDLE.name, scratch / "model", trained[best].model
    model.save(saved)
    write_bundle(
        bundle, saved, best, calibrations, info.preprocessing, pool, trained[best].features
    )

    audit, suspects = audit_labels(probe.out_of_fold, Path(paths.SUSPECTS.name))
    write_table(out / paths.SUSPECTS.name, [suspects])
    copies = find_copies(pool, probe.features, held_out, test_features["probe"])
    earlier = [*prepared.census.findings, *copies, *audit.findings, *diagnosis.findings]
    unfamiliar = unfamiliar_in(bundle, test_features[best])
    evaluation, findings = evaluate_run(
        calibrations, val, test, params.calibration, earlier, unfamiliar
    )
    assert evaluation.shipped is not None
    mistakes = evaluation.shipped.mistakes
    heatmaps = of_worst_mistakes(model, held_out, test[best])
    return Run(
        evaluation=evaluation,
        findings=findings,
        held_out=held_out,
        params=params,
        census=prepared.census,
        history=tuned.history if tuned else [],
        diagnosis=diagnosis,
        costs={name: regime.cost for name, regime in trained.items()},
        audit=audit,
        pool=pool.split,
        heatmaps=heatmaps.overlays(held_out.images, mistakes.row, mistakes.predicted),
        contact_sheet=prepared.contact_sheet.read_bytes(),
    )
