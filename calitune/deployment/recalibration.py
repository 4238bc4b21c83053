"""Three ways from a bundle to one for another site. Each says what it did, and what it assumes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from calitune.calibration.bundle import (
    INDEX,
    Bundle,
    Method,
    Recalibration,
    read_statistics,
    save_bundle,
    without_familiarity,
)
from calitune.calibration.familiarity import choose_threshold, rows_needed
from calitune.calibration.fitting import CALIBRATORS, complete, fit_calibration
from calitune.calibration.params import DecisionParams
from calitune.calibration.proportions import independent_units, numbered
from calitune.calibration.single import fit_offsets, without_thresholds
from calitune.calibration.stored import Calibration
from calitune.calibration.temperature import fit_temperature
from calitune.core import progress
from calitune.core.errors import CalituneError, abridge
from calitune.core.files import sha256
from calitune.core.outputs import Outputs
from calitune.core.task import strata
from calitune.deployment.site import Site
from calitune.evaluation.comparison import compare
from calitune.evaluation.shipped import DecidedRows, score_decisions
from calitune.pipeline.params import Params
from calitune.prediction.batch import Tally
from calitune.prediction.engine import Engine
from calitune.prediction.inputs import count_images, gather
from calitune.prediction.predictor import predictions_of
from calitune.reporting.tables import decision_figures
from calitune.reporting.terminal import side_by_side
from calitune.version import VERSION

FOLDS = 5
FEWEST = 20  # images or groups; fewer would leave a fold, or a prevalence, to chance
VERDICTS = {
    "better": "NLL is significantly lower.",
    "worse": "NLL is significantly higher: keep the old bundle, or label more images.",
    "cannot tell": "The change in NLL is not statistically significant.",
}


def from_labels(bundle: Bundle, site: Site, params: Params) -> Bundle:
    """Fit the temperature, class offsets and every threshold again."""
    outputs, decision = site.outputs, params.decision
    kinds = len(np.unique(outputs.targets, axis=0))
    if independent_units(outputs.groups, len(outputs)) < FEWEST or kinds < 2:
        raise CalituneError(
            f"recalibrating needs at least {FEWEST} labelled images, or groups of them, and two "
            "classes. With fewer, state the classes' prevalences with --prevalence."
        )
    old, new = bundle.calibration, refit(outputs, decision)
    progress.say(
        f"On these images the temperature goes from {old.temperature:.3f} to "
        f"{new.temperature:.3f}, and the thresholds are chosen again. {_offsets_said(new, outputs)}"
    )
    before, after = _out_of_fold(old, outputs, decision)
    columns = {
        name: decision_figures(outputs.task.name, score_decisions(rows, params.calibration))
        for name, rows in {"before": before, "after": after}.items()
    }
    progress.say(side_by_side(f"Out of fold, in {FOLDS} folds:", columns))
    progress.say(VERDICTS[after.nll_against(before).verdict])
    for finding in [*site.census.findings, *new.findings]:
        progress.say(f"- {finding.code}: {finding.message}")
    return _with_new_familiarity(
        bundle.replace(calibration=new), site, old.decision.unfamiliar_share
    )


def from_unlabelled(engine: Engine, source: Path) -> tuple[Bundle, int]:
    """Shift to the prevalences that the model finds among these images. Also gives their number."""
    bundle, tally = engine.bundle, Tally(engine.bundle)
    images, count = gather(source), count_images([source])
    predictions = progress.track(predictions_of(engine, images), "predicting", count)
    rows = [[*p.probabilities.values()] for p in tally.counting(predictions) if p.error is None]
    if len(rows) < FEWEST:
        raise CalituneError(f"{source} has {len(rows)} readable images, and this needs {FEWEST}.")
    calibrator = CALIBRATORS[bundle.task_name]
    prevalences = calibrator.estimate_prevalences(bundle.calibration, np.array(rows))
    progress.say(f"The classes' prevalences were estimated from {len(rows):,} unlabelled images.")
    shifted = _shifted(bundle, prevalences)
    progress.say(tally.warnings())
    if bundle.drift_warning(tally.distances):
        progress.say("That speaks against the assumption, so these prevalences may be far out.")
    return shifted, len(rows)


def from_prevalences(bundle: Bundle, stated: Mapping[str, float]) -> Bundle:
    if unknown := [name for name in stated if name not in bundle.classes]:
        raise CalituneError(
            f"the bundle has no class {abridge(map(repr, unknown))}. "
            f"Its classes are {abridge(map(repr, bundle.classes), 30)}."
        )
    calibrator = CALIBRATORS[bundle.task_name]
    prevalences = calibrator.complete_prevalences(bundle.calibration, bundle.classes, stated)
    return _shifted(bundle, prevalences)


def save_recalibrated(
    out: Path, bundle: Bundle, parent: Path, method: Method, data: Path | None, images: int
) -> None:
    """Write `bundle` with the weights of the bundle in `parent`, and record where it came from."""
    step = Recalibration(
        method=method,
        parent_sha256=sha256(parent / INDEX),
        # The name alone: a bundle travels, and a path tells of its maker's machine.
        data=None if data is None else data.resolve().name.encode(errors="replace").decode(),
        images=images,
        calitune=VERSION,
    )
    provenance = bundle.provenance.replace(recalibrations=[*bundle.provenance.recalibrations, step])
    recorded = bundle.replace(format=Bundle.FORMAT, provenance=provenance)
    save_bundle(out, recorded, parent, read_statistics(parent, bundle))


def refit(site: Outputs, decision: DecisionParams) -> Calibration:
    """A temperature and thresholds, with offsets as far as the labels support them."""
    if CALIBRATORS[site.task.name].ALWAYS_HAS_OFFSETS or not _offsets_help(site):
        return fit_calibration(site, decision)
    fit, offsets = fit_offsets(site)
    return complete(without_thresholds(site, decision, fit, offsets), site)


def _out_of_fold(
    old: Calibration, site: Outputs, decision: DecisionParams
) -> tuple[DecidedRows, DecidedRows]:
    """The rows before and after. Each fold gets all of `refit`, so no choice flatters the gain."""
    before, after = [], []
    for _, judged, others in _folds(site):
        before.append(DecidedRows.of(old, judged))
        after.append(DecidedRows.of(refit(others, decision), judged))
    return DecidedRows.join(before), DecidedRows.join(after)


def _offsets_help(site: Outputs) -> bool:
    """Whether they lower NLL significantly, out of fold."""
    with_offsets, without = np.empty(len(site)), np.empty(len(site))
    for rows, judged, others in _folds(site):
        fit, offsets = fit_offsets(others)
        shifted = judged.logits / fit.temperature + np.array(offsets)
        with_offsets[rows] = site.task.nll(shifted, judged.targets)
        without[rows] = judged.nll(fit_temperature(others.logits, others.targets).temperature)
    return compare(with_offsets, without, site.groups, higher_is_better=False).verdict == "better"


def _folds(site: Outputs) -> Iterator[tuple[np.ndarray, Outputs, Outputs]]:
    """Each fold's rows, its outputs, and the others'. Groups are dealt whole, class by class."""
    group = numbered(site.groups, len(site))
    _, first_rows = np.unique(group, return_index=True)
    shuffled = np.random.default_rng(0).permutation(len(first_rows))
    dealt = np.lexsort((shuffled, strata(site.targets)[first_rows]))
    fold_of_row = np.argsort(dealt)[group] % FOLDS
    for fold in range(FOLDS):
        rows, others = np.flatnonzero(fold_of_row == fold), np.flatnonzero(fold_of_row != fold)
        yield rows, site.take(rows), site.take(others)


def _shifted(bundle: Bundle, prevalences: np.ndarray) -> Bundle:
    calibration = CALIBRATORS[bundle.task_name].shift_to_prevalences(
        bundle.calibration, prevalences
    )
    changes = zip(bundle.classes, bundle.calibration.frequencies, prevalences, strict=True)
    largest_first = sorted(changes, key=lambda change: -change[2])
    lines = (f"  {name}: {old:.1%} -> {new:.1%}" for name, old, new in largest_first)
    progress.say("Prevalences of the classes, before -> after:\n" + abridge(lines, 30, "\n"))
    progress.say(
        "This assumes that each class looks as it did in training, and only its prevalence "
        f"differs. {calibration.findings[-1].message} Check them with `calitune evaluate`."
    )
    if calibration.rule.ignores_prevalence:
        progress.say(f"Under the {calibration.decision.rule} rule, no label changes.")
    return bundle.replace(calibration=calibration)


def _with_new_familiarity(bundle: Bundle, site: Site, old_proportion: float) -> Bundle:
    """The site's own images become ordinary: the threshold of familiarity is chosen from them."""
    decision = bundle.calibration.decision
    proportion = decision.unfamiliar_share
    if bundle.familiarity is None:
        progress.say("This bundle does not measure how familiar an image is; only training can.")
        return bundle
    if proportion == 0:
        return without_familiarity(bundle)
    was_far = site.scored.far(bundle).mean()
    if familiarity := choose_threshold(site.scored.distances, proportion):
        progress.say(
            f"{was_far:.1%} of these images were unfamiliar. They now count as ordinary: the "
            f"distance that refers an image goes from {bundle.familiarity.threshold:.2f} to "
            f"{familiarity.threshold:.2f}."
        )
        return bundle.replace(familiarity=familiarity)
    progress.say(
        f"{was_far:.1%} of these images are unfamiliar. That threshold stays as it was, since a "
        f"new one needs {rows_needed(proportion):,} images."
    )
    unchanged = decision.model_copy(update={"unfamiliar_share": old_proportion})
    return bundle.replace(calibration=bundle.calibration.replace(decision=unchanged))


def _offsets_said(calibration: Calibration, outputs: Outputs) -> str:
    if calibration.scales:
        return "Each label's scale and offset move as far as its images support."
    if not calibration.offsets:
        return "The images do not support class offsets."
    absent = [repr(name) for k, name in enumerate(outputs.classes) if k not in outputs.targets]
    seldom = f" No image here is {abridge(absent)}, so the new bundle will seldom say so."
    return "The images support class offsets." + (seldom if absent else "")
