"""Findings that call for no action, in the order that they are shown."""

from functools import partial

from calitune.core.errors import abridge
from calitune.dataset import facts as data
from calitune.decisions import facts as validation
from calitune.evaluation import facts as held_out
from calitune.probe.facts import FEWEST_IMAGES, SelfTraining
from calitune.reporting.findings import kinds
from calitune.reporting.findings.phrases import get_more, name_of, named, rows_of, size_of, target

information = partial(kinds.kind, "information")


@information("Whether unlabelled images were learnt from, and what that gained")
def self_training(found: SelfTraining) -> str:
    if found.obstacle:
        cause = {
            "turned off": f"model.self_training is false, so {found.unlabelled:,} unlabelled "
            "images are not used",
            "multi-label": "it needs one label per image",
            "too few images": f"it needs at least {FEWEST_IMAGES} unlabelled images, and has "
            f"{found.unlabelled}",
        }[found.obstacle]
        return f"Self-training is off, as {cause}."
    before, after = found.before, found.after
    assert before and after
    of_all = f" of the {found.unlabelled:,}" if found.used < found.unlabelled else ""
    return (
        f"Self-training is {'on' if found.is_on else 'off, as validation shows no clear gain'}. "
        f"Learning from {found.used:,}{of_all} unlabelled images took the probe's accuracy on "
        f"{after.rows:,} validation images from {before.accuracy:.1%} to {after.accuracy:.1%}, its "
        f"balanced accuracy from {before.balanced_accuracy:.1%} to {after.balanced_accuracy:.1%}, "
        f"and its calibrated NLL from {before.nll:.3f} to {after.nll:.3f}."
    )


@information("Validation has no mistake")
def temperature_unidentified(found: validation.TemperatureUnidentified) -> str:
    return (
        f"The model makes no mistake on the {rows_of(found.sample)}, so they cannot say how sure "
        "it should be. The temperature was set for a mean confidence of "
        f"{found.answers + 1}/{found.answers + 2}, the most that they support. To learn more, "
        f"{get_more(found.sample)}, with hard cases among them."
    )


@information("Validation cannot support the prediction sets' target coverage")
def coverage_unsupported(found: validation.CoverageUnsupported) -> str:
    too_small = f"{name_of(found.sample)} is too small for {target(found.target)} coverage"
    if not found.classes:
        return (
            f"{too_small}, which takes {found.needed:,} rows that are independent, so every "
            "prediction set holds every class."
        )
    result = "The coverage holds for those classes together, not for each."
    if found.always_in_set:
        result = "Every prediction set holds what is named here."
    elif found.sample.source == "site":
        result = "Such a class keeps the threshold that it had, if it had one."
    return (
        f"{too_small} of {abridge(map(repr, found.classes))}: that takes {found.needed:,} "
        f"independent rows of a class. {result}"
    )


@information(
    "`calitune evaluate` or `recalibrate` was given images that the bundle has learnt from"
)
def seen_images(found: data.SeenImages) -> str:
    return (
        f"{found.seen:,} images were set aside, since they or their relatives have trained or "
        f"calibrated this bundle. {found.others:,} are left."
    )


@information("Large groups, a rare class or a tiny data set overruled the held-out draw")
def held_out_moved(found: data.HeldOutMoved) -> str:
    def in_words(move: data.Move) -> str:
        cause = {
            "proportion": "the groups that were drawn are far from data.test_fraction",
            "untrained class": f"{move.label!r} would have no training image",
            "empty test": "no image was drawn",
            "empty val": "validation would be empty",
        }[move.cause]
        way = "into" if move.is_held_out else "out of"
        return f"{named(move.ids, 'file', 5)} moved {way} the held-out set, as {cause}"

    return (
        "Some images are not where their own draw puts them: "
        f"{abridge(map(in_words, found.moves), 10, '; ')}. They can move back when the data "
        "changes."
    )


@information("The held-out set has under 200 rows or groups")
def small_held_out(found: held_out.SmallHeldOut) -> str:
    return (
        f"The held-out set has only {size_of(found.sample)}, so the intervals are wide and only "
        "large differences can show."
    )
