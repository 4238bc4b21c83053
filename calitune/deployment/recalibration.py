"""Recalibrating a bundle for a new site, from labels, unlabelled images or stated prevalences."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from calitune.bundle import (
    INDEX,
    Bundle,
    Method,
    Recalibration,
    open_bundle,
    read_statistics,
    save_bundle,
    without_familiarity,
)
from calitune.core import progress
from calitune.core.callers import SiteCaller
from calitune.core.errors import CalituneError, abridge
from calitune.core.files import scratch_folder, sha256
from calitune.core.outputs import Outputs
from calitune.core.user_files import new_folder
from calitune.decisions.facts import FEWEST_AT_SITE as FEWEST
from calitune.decisions.fitting import CALIBRATORS
from calitune.decisions.stored import Calibration
from calitune.deployment.refit import FOLDS, out_of_fold, reachable_target, refit
from calitune.deployment.site import Site, read_site, site_params
from calitune.evaluation.shipped import DecidedRows, score_decisions
from calitune.familiarity.thresholds import choose_thresholds, rows_needed
from calitune.migrations import bundles as migrations
from calitune.pipeline.params import Params
from calitune.prediction.batch import Tally
from calitune.prediction.inputs import count_images, gather
from calitune.prediction.predictor import load_engine, predictions_of
from calitune.proportions import independent_units
from calitune.reporting.findings import message_of
from calitune.reporting.tables import decision_figures
from calitune.reporting.terminal import side_by_side
from calitune.version import VERSION

VERDICTS = {
    "better": "NLL is significantly lower.",
    "worse": "NLL is significantly higher: keep the old bundle, or label more images.",
    "cannot tell": "The change in NLL is not statistically significant.",
}


def from_labels(asked: SiteCaller, out: Path) -> None:
    """Refit the temperature, class offsets and thresholds, as far as the labels support each."""
    with new_folder(out) as folder, scratch_folder() as scratch:
        old, engine = _open(asked.bundle), load_engine(asked.bundle)
        params = site_params(old, asked, refits=True)
        new, images, advice = _refit_bundle(old, read_site(engine, params, scratch), params)
        _save(folder, new, asked.bundle, "labelled", asked.data, images)
    _conclude(out, new, advice)


def from_unlabelled(parent: Path, out: Path, source: Path) -> None:
    """Correct for prior shift, with prevalences estimated from the predictions on `source`."""
    with new_folder(out) as folder:
        old = _open(parent)
        tally, count = Tally(old), count_images([source])
        predictions = predictions_of(load_engine(parent), gather(source))
        predictions = tally.counting(progress.track(predictions, "predicting", count))
        rows = np.array([[*p.probabilities.values()] for p in predictions if p.error is None])
        if len(rows) < FEWEST:
            raise CalituneError(
                f"{source} has {len(rows)} readable images, and this needs {FEWEST}."
            )
        progress.say(f"The prevalences were estimated from {len(rows):,} unlabelled images.")
        new = _shifted(old, CALIBRATORS[old.task_name].estimate_prevalences(old.calibration, rows))
        progress.say(tally.warnings())
        if tally.drift():
            progress.say("That speaks against the assumption, so these prevalences may be far out.")
        _save(folder, new, parent, "unlabelled", source, len(rows))
    _conclude(out, new)


def from_prevalences(parent: Path, out: Path, stated: Mapping[str, float]) -> None:
    with new_folder(out) as folder:
        old = _open(parent)
        if unknown := [name for name in stated if name not in old.classes]:
            raise CalituneError(
                f"the bundle has no class {abridge(map(repr, unknown))}. "
                f"Its classes are {abridge(map(repr, old.classes), 30)}."
            )
        calibrator = CALIBRATORS[old.task_name]
        new = _shifted(old, calibrator.complete_prevalences(old.calibration, old.classes, stated))
        _save(folder, new, parent, "prevalence", None, 0)
    _conclude(out, new)


def _open(folder: Path) -> Bundle:
    open_bundle(folder)  # refuses a damaged one
    return Bundle.load(folder / INDEX, migrations.bundle_to_recalibrate)


def _refit_bundle(bundle: Bundle, site: Site, params: Params) -> tuple[Bundle, int, str]:
    """The refitted bundle, the number of images, and advice in case it refers every image."""
    old, outputs = bundle.calibration, site.outputs
    kinds = len(np.unique(outputs.targets, axis=0))
    if independent_units(outputs.groups, len(outputs)) < FEWEST or kinds < 2:
        unseen = f", apart from the {site.census.seen:,} that were set aside" * bool(
            site.census.seen
        )
        raise CalituneError(
            f"recalibrating needs at least {FEWEST} labelled images, or groups of them, and two "
            f"classes{unseen}. With fewer, state the classes' prevalences with --prevalence."
        )
    new = refit(old, outputs, params.decision)
    before, after = out_of_fold(old, outputs, params.decision)
    advice = ""
    if new.thresholds.referral is None:
        after = replace(after, referred=np.ones(len(outputs), bool))  # whatever a fold's fit did
        advice = _referral_advice(new, outputs)
    if not after.hits.all():  # the fit may have removed mistakes that new images would show
        findings = [each for each in new.findings if each.code != "temperature_unidentified"]
        new = new.replace(findings=findings)

    progress.say(_what_changed(old, new, outputs))
    columns = {
        name: decision_figures(outputs.task.name, score_decisions(rows, params.calibration))
        for name, rows in {"before": before, "after": after}.items()
    }
    progress.say(side_by_side(f"Out of fold, in {FOLDS} folds:", columns))
    if not advice and after.referred.mean() > DecidedRows.of(new, outputs).referred.mean() + 0.1:
        progress.say("The new bundle refers fewer: it was fitted to more images than a fold was.")
    progress.say(VERDICTS[after.nll_against(before).verdict])
    for finding in [*site.census.findings, *new.findings]:
        if finding.code != "referral_unsupported":  # that comes last, with the advice
            progress.say(f"- {finding.code}: {message_of(finding)}")
    bundle = _with_new_familiarity(bundle.replace(calibration=new), site, old)
    return bundle.having_seen(outputs.rows["content"]), len(outputs), advice


def _what_changed(old: Calibration, new: Calibration, site: Outputs) -> str:
    said = (
        f"On these images the temperature goes from {old.temperature:.3f} to {new.temperature:.3f}."
    )
    if new.scales:
        return f"{said} Each label's scale and offset move as far as its images support."
    if new.offsets == old.offsets:
        return f"{said} They do not support new class offsets, so the classes are not shifted."
    absent = [repr(name) for k, name in enumerate(site.classes) if k not in site.targets]
    seldom = f" No image here is {abridge(absent)}, so the new bundle will seldom say so."
    return f"{said} The images support class offsets.{seldom if absent else ''}"


def _referral_advice(new: Calibration, site: Outputs) -> str:
    target = new.decision.target_accuracy
    said = f"On these {len(site):,} images no confidence reaches {100 * target:g}% accuracy."
    if lower := reachable_target(new, site):
        option = f"-S decision.target_accuracy={lower:g}"
        said += (
            f" To accept less, and up to {100 * (1 - lower):.0f}% missed of each class, run this "
            f"command with `{option}` and another --out."
        )
    return said


def _shifted(bundle: Bundle, prevalences: np.ndarray) -> Bundle:
    old = bundle.calibration
    new = CALIBRATORS[bundle.task_name].shift_to_prevalences(old, prevalences)
    changes = zip(bundle.classes, old.frequencies, new.frequencies, strict=True)
    largest_first = sorted(changes, key=lambda change: -change[2])
    lines = (f"  {name}: {before:.1%} -> {after:.1%}" for name, before, after in largest_first)
    progress.say("Prevalences of the classes, before -> after:\n" + abridge(lines, 30, "\n"))
    progress.say(
        "This assumes that each class looks as it did in training, and only its prevalence "
        f"differs. {message_of(new.caveats[0])} Check them with `calitune evaluate`."
    )
    if new.rule.ignores_prevalence:
        progress.say(f"Under the {new.decision.rule} rule, this shift changes no label.")
    return bundle.replace(calibration=new)


def _with_new_familiarity(bundle: Bundle, site: Site, old: Calibration) -> Bundle:
    """Refit the out-of-distribution threshold and the drift reference on the site's images."""
    decision = bundle.calibration.decision
    proportion = decision.unfamiliar_share
    if bundle.familiarity is None:
        progress.say("This bundle does not measure how familiar an image is; only training can.")
        return bundle
    if proportion == 0:
        return without_familiarity(bundle)
    novelty, by_ratio = site.scored.novelty, bundle.familiarity.ratio_threshold is not None
    was_far = bundle.is_unfamiliar(novelty).mean()
    if familiarity := choose_thresholds(novelty, site.outputs.groups, proportion, by_ratio):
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
    unchanged = decision.model_copy(update={"unfamiliar_share": old.decision.unfamiliar_share})
    return bundle.replace(calibration=bundle.calibration.replace(decision=unchanged))


def _save(
    folder: Path, bundle: Bundle, parent: Path, method: Method, data: Path | None, images: int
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
    recorded = bundle.replace(provenance=provenance).identified()
    save_bundle(folder, recorded, parent, read_statistics(parent, bundle))


def _conclude(out: Path, bundle: Bundle, advice: str = "") -> None:
    if bundle.calibration.thresholds.referral is not None:
        progress.say(f"The new bundle is {out}.")
    else:
        advice = advice or "So did the old one, and only labelled images can change that."
        progress.say(f"The new bundle, {out}, decides nothing: it refers every image. {advice}")
