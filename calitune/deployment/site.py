"""Evaluating a bundle on another site's labelled images, with the pipeline's own evaluation."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from calitune.bundle import Bundle
from calitune.core import progress
from calitune.core.callers import SiteCaller, advising, as_typed
from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.core.files import scratch_folder, to_json, write_text
from calitune.core.outputs import Outputs
from calitune.core.params import dotted
from calitune.core.split import Split
from calitune.core.task import task_named
from calitune.core.user_files import output_file
from calitune.dataset.census import Census, describe
from calitune.dataset.facts import SeenImages
from calitune.dataset.prepare import read_labelled
from calitune.deployment.unknown_classes import (
    UnknownClass,
    about_unknown,
    count_unknown,
    counting_unknown,
    known_part,
)
from calitune.evaluation.findings import about_drift
from calitune.evaluation.run import evaluate_model
from calitune.evaluation.stored import Evaluation
from calitune.familiarity.drift import Drift
from calitune.familiarity.mahalanobis import taken
from calitune.network.overlays import Heatmaps, classes_to_show
from calitune.pipeline.params import Params, apply_overrides, parse_params
from calitune.prediction.engine import Engine, Scored, scores_of
from calitune.prediction.inputs import AnyPath
from calitune.prediction.predictor import load_engine
from calitune.reporting.findings import as_lines, worded
from calitune.reporting.page import Contents, render

# The bundle has settled how a file becomes a picture, and nothing here is split or trained.
SETTLED = (
    *("seed", "model", "finetune", "data.source", "data.image_size", "data.fit", "data.bands"),
    *("data.window", "data.val_fraction", "data.test_fraction", "data.split_seed"),
    *("data.split_by", "data.held_out", "data.folds", "data.task", "data.unlabelled"),
    *("data.max_auto_size", "data.keep_shape"),
)


class AllSeenError(CalituneError):
    def __init__(self, seen: int, source: str) -> None:
        self.seen = seen
        super().__init__(
            f"all {seen:,} images of {source} have trained or calibrated this bundle, or are "
            "related to one that has, so they cannot judge it. Give it images that it has not seen."
        )


@dataclass(frozen=True)
class Site:
    """Labelled images of a bundle's classes, and its model's outputs on them."""

    split: Split
    census: Census
    outputs: Outputs
    scored: Scored
    unknown: dict[str, UnknownClass]  # the source's other classes
    drift: Drift | None  # of all its images, as `predict` would see them


@dataclass(frozen=True)
class SiteResult:
    evaluation: Evaluation | None  # None where no image is of a class that the bundle knows
    findings: list[Facts]
    unknown: dict[str, UnknownClass]
    classes: list[str]
    seen: int  # images that were set aside


def site_params(bundle: Bundle, asked: SiteCaller, refits: bool) -> Params:
    """The bundle's `decision` parameters with each -S. Only one who `refits` may change those."""
    settled = SETTLED if refits else (*SETTLED, "decision")
    keys = [override.partition("=")[0] for override in asked.given]
    if idle := [key for key in keys if key in settled or key.partition(".")[0] in settled]:
        raise CalituneError(
            f"{abridge(idle)} would change nothing here: the bundle has settled it."
        )
    calibration = bundle.calibration
    decision = calibration.decision.model_dump()
    if calibration.positive is not None:  # or the class that is rarer here would take its place
        decision["positive_class"] = bundle.classes[calibration.positive]
    values = {"data": {"source": str(asked.data), "table": asked.table}, "decision": decision}
    params = parse_params(apply_overrides(values, asked.given))
    params.decision.check_classes(bundle.classes, bundle.task_name)
    return params


def read_site(
    engine: Engine,
    params: Params,
    scratch: Path,
    keeps_unknown: bool = False,
    frame: pd.DataFrame | None = None,
) -> Site:
    """Read and score the images. They are memory-mapped from `scratch`, so drop them first."""
    bundle = engine.bundle
    whole, census = read_labelled(
        params.data,
        bundle.preprocessing,
        bundle.task,
        scratch,
        keeps_unknown,
        bundle.has_seen(),
        frame,
    )
    progress.say(describe(census))
    if not len(whole):
        raise AllSeenError(census.seen, params.data.source)
    progress.say(as_lines(census.findings))
    scored, unlike = scores_of(engine, whole.images), whole.rows["unlike"].to_numpy(bool)
    referred = scored.decisions(bundle).unsure | bundle.is_unfamiliar(scored.novelty) | unlike
    wider = task_named(bundle.task_name, census.classes)
    rows, split = known_part(whole, bundle.task)
    return Site(
        split,
        census,
        Outputs(scored.logits[rows], split.targets, split.rows, bundle.task),
        Scored(scored.logits[rows], taken(scored.novelty, rows)),
        count_unknown(wider, len(bundle.classes), whole.targets, referred),
        bundle.new_batch().add(scored.novelty, unlike).drift(),
    )


def evaluate(
    bundle: AnyPath,
    source: AnyPath | pd.DataFrame,
    params: Mapping[str, object] | None = None,
    *,
    out: AnyPath | None = None,
) -> dict[str, JsonValue]:
    """Score a bundle or an .onnx file on labelled images, as `calitune evaluate --json` does.

    `source` is a folder, an .npz file, or a DataFrame with the columns `path` and `label`. `params`
    say how to read it, such as {"data.table": "labels.csv"}. `out` is a folder for report.html.
    """
    frame = source if isinstance(source, pd.DataFrame) else None
    data = Path() if isinstance(source, pd.DataFrame) else Path(source).expanduser()
    given = [f"{key}={as_typed(value)}" for key, value in dotted(params or {}).items()]
    asked = SiteCaller(Path(bundle).expanduser(), data, None, given, Path(out) if out else None)
    with advising(asked), progress.shown(None):
        return dict(json.loads(site_json(evaluate_site(asked, frame))))


def evaluate_site(asked: SiteCaller, frame: pd.DataFrame | None = None) -> SiteResult:
    """Score a bundle or a graph, and write the report if one is asked for."""
    engine = load_engine(asked.bundle)
    bundle, params = engine.bundle, site_params(engine.bundle, asked, refits=False)

    def scored(site: Site, report: Path | None) -> SiteResult:
        earlier = [*site.census.findings, *about_unknown(site.unknown, bundle.classes)]
        if not len(site.split):
            findings = [*earlier, *about_drift(site.drift, None)]
            return SiteResult(None, findings, site.unknown, bundle.classes, site.census.seen)
        unlike = site.split.rows["unlike"].to_numpy(bool)
        unfamiliar = bundle.is_unfamiliar(site.scored.novelty) | unlike
        evaluation, findings = evaluate_model(
            bundle.calibration,
            None,
            site.outputs,
            params.calibration,
            [*earlier, *bundle.calibration.caveats],
            unfamiliar if bundle.familiarity or unfamiliar.any() else None,
            site.drift,
        )
        evaluation = evaluation.replace(
            shipped=counting_unknown(evaluation.leading, site.unknown),
            model=bundle.id,
            is_recalibrated=any(
                step.method == "labelled" for step in bundle.provenance.recalibrations
            ),
        )
        if report:
            heatmaps = _mistake_heatmaps(engine, site, evaluation)
            page = Contents(evaluation, findings, site.split, census=site.census, heatmaps=heatmaps)
            write_text(report, render(page))
        return SiteResult(evaluation, findings, site.unknown, bundle.classes, site.census.seen)

    writing = output_file(asked.report) if asked.report else nullcontext()
    with writing as report, scratch_folder() as scratch:
        try:
            return scored(
                read_site(engine, params, scratch, keeps_unknown=True, frame=frame), report
            )
        except AllSeenError as error:
            return SiteResult(
                None, [SeenImages(seen=error.seen, others=0)], {}, bundle.classes, error.seen
            )


def _mistake_heatmaps(
    engine: Engine, site: Site, evaluation: Evaluation
) -> dict[int, tuple[np.ndarray, int]]:
    """By row, heatmaps of the mistakes that the report shows."""
    assert evaluation.shipped is not None
    mistakes = evaluation.shipped.mistakes
    if not engine.has_gradients or not mistakes.row:
        return {}
    rows = np.array(mistakes.row)
    labels = classes_to_show(site.outputs)[rows]
    return Heatmaps(rows, labels, engine.heat(site.split.batch(rows), labels)).overlays(
        site.split.images
    )


def site_json(result: SiteResult) -> str:
    """What `calitune evaluate --json` prints. Accuracy is that of `predict`'s labels."""
    evaluation = result.evaluation
    always = {
        "seen": result.seen,
        "findings": worded(result.findings),
        "classes": result.classes,
        "unknown_classes": result.unknown,
    }
    if evaluation is None:
        return to_json(to_jsonable_python({"rows": 0, **always}))
    shipped, scores = evaluation.shipped, evaluation.regimes[evaluation.bundled].test
    assert shipped is not None and scores is not None
    figures = {
        "model": evaluation.model,
        "rows": scores.rows,
        "accuracy": shipped.accuracy.value,
        "balanced_accuracy": shipped.balanced_accuracy,
        "mean_average_precision": scores.mean_average_precision,
        "nll": scores.nll_after,
        "ece": scores.ece_after,
        "ece_floor": scores.ece_floor_after,
        "auroc": scores.auroc_after,
        "referred": shipped.referred.value,
        "missed": shipped.missed,
        "unfamiliar": shipped.unfamiliar and shipped.unfamiliar.value,
        "targets": {name: check.verdict for name, check in shipped.targets.items()},
        **always,
        "shipped": shipped,
        "details": scores,
    }
    return to_json(to_jsonable_python(figures))
