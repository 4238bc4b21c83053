"""Findings that put a run's figures or its model in doubt, in the order that they are shown."""

from functools import partial

from calitune.checks import facts as checks
from calitune.core.callers import caller
from calitune.core.errors import abridge
from calitune.dataset import facts as data
from calitune.decisions import facts as validation
from calitune.evaluation import facts as held_out
from calitune.reporting.findings import kinds
from calitune.reporting.findings.phrases import (
    how_to_keep,
    measured,
    named,
    rows_of,
    target,
    trying,
)

urgent = partial(kinds.kind, "urgent")
RESPLIT = (
    "calitune never changes your own splits. To let it split, set data.split_column to null for a "
    "table, or data.layout to any/class for class folders, with an any/ for each level above them."
)


@urgent("The model is poor, and the images were shrunk much", "Try a larger image size.")
def images_shrunk(found: checks.ImagesShrunk) -> str:
    return (
        f"The images were shrunk from about {found.own} to {found.size}, and balanced accuracy on "
        f"validation is only {found.balanced_accuracy:.0%}. Small details may be lost at that "
        f"size. A larger one takes longer.{trying(found.advice)}"
    )


@urgent(
    "True classes get no more probability than shuffled labels would, within 3 standard "
    "deviations; or NLL falls for ever as the temperature grows",
    kinds.CHECK_LABELS,
)
def no_better_than_chance(found: validation.NoBetterThanChance) -> str:
    return (
        f"As far as {rows_of(found.sample)} can tell, the model is no better than chance. "
        "No temperature mends that. Check that labels and classes line up."
    )


@urgent("The folders that were taken for classes may not be the classes", kinds.CHECK_LABELS)
def ambiguous_layout(found: data.AmbiguousLayout) -> str:
    classes, folders, layout = (
        named(found.classes, "folder", 4),
        named(found.folders, "folder", 4),
        found.layout,
    )
    doubt = {
        "splits inside": f"The classes ({classes}) hold the folders {folders}, which were mixed "
        f"and split anew. If those are your splits, set data.layout to {layout}/split",
        "class inside another": f"The folders {folders} are named after one class and lie in "
        "another, whose label their images got. If that is wrong, leave them out with data.exclude",
        "same folders inside": f"The folders {classes} were taken for the classes, but they hold "
        f"the same folders: {folders}. If those are the classes, set data.layout to "
        f"{layout.replace('class', 'any')}/class, or leave some folders out with data.exclude",
        "named as splits": f"The folders {folders} were taken for classes, but are named after "
        "splits. If they are splits, arrange them as train/CLASS and test/CLASS",
    }[found.sign]
    return f"{doubt}. If all is as you meant it, set data.layout to {layout}."


@urgent("Some images look like segmentation masks", kinds.CHECK_IMAGES)
def mask_like(found: data.MaskLike) -> str:
    return (
        f"{found.images:,} images look like masks, with a few flat colours on black, unlike the "
        f"others: {named(found.examples, 'file')} and so on. Leave masks out with data.exclude, "
        "such as [masks] for folders or ['*_mask*'] for files."
    )


@urgent(
    "A held-out figure is significantly below its target, or the sensitivity rule has a "
    "specificity under 20%",
    kinds.LABEL_MORE,
    recalibrating_helps=True,
)
def target_missed(found: held_out.TargetMissed) -> str:
    label = "" if found.weakest_label is None else f", for the label {found.weakest_label!r},"
    figures = {
        "accuracy": "accuracy on images that are not referred",
        "coverage": "coverage of the prediction sets",
        "sensitivity": f"sensitivity under the sensitivity rule{label}",
    }
    sentences = [
        f"Held-out {figures[name]} is {measured(check.measured)}, significantly below its target "
        f"of {target(check.target)}."
        for name, check in found.missed.items()
    ]
    if sentences:
        sentences.append("The images that chose the thresholds are too few, or unlike these.")
    if found.useless_specificity is not None:
        sentences.append(
            f"The rule for {target(found.target_sensitivity)} sensitivity has a specificity of "
            f"{found.useless_specificity:.1%}: it calls nearly every image positive. That target "
            "needs a better model, or more positive images."
        )
    if found.is_rule_unused:
        sentences.append("The sensitivity rule is not in use, so its figures call for no action.")
    return " ".join(sentences)


@urgent(
    "No held-out image gets a class that some have, and 5 or more of its images were missed",
    kinds.LABEL_CLASSES,
    recalibrating_helps=True,
)
def class_never_predicted(found: held_out.ClassNeverPredicted) -> str:
    classes = abridge(f"{name!r} ({rows:,} held out)" for name, rows in found.rows.items())
    advice = " Add training images of such a class." if caller().trains else ""
    advice += f" The balanced rule favours rare classes.{trying(found.advice)}" * bool(found.advice)
    return f"The model gives no held-out image the label {classes}.{advice}"


@urgent(
    "A class is missed without referral over twice as often as `decision.max_missed` allows",
    kinds.LABEL_CLASSES,
    recalibrating_helps=True,
)
def errors_escape_referral(found: held_out.ErrorsEscapeReferral) -> str:
    classes = abridge(
        f"{name!r} ({escaped:,} of {rows:,}, {escaped / rows:.0%})"
        for name, (escaped, rows) in found.counts.items()
    )
    cause = "The images that chose the thresholds are too few, or unlike these."
    if found.advice:
        cause = f"The low target accuracy has loosened the bound on misses.{trying(found.advice)}"
    return f"Many held-out images of {classes} get another label and are not referred. {cause}"


@urgent("A group, or a DICOM patient, is in two splits", kinds.KEEP_GROUPS)
def group_overlap(found: data.GroupOverlap) -> str:
    if found.by == "patient":
        return (
            "DICOM files of one patient are in two splits, which flatters the scores: "
            f"{named(found.groups, 'patient', 3)}. With data.group_column: PatientID, calitune "
            "splits by patient."
        )
    return (
        "Images of one group are in two splits, which flatters the scores: "
        f"{named(found.groups, 'group')}. {RESPLIT}"
    )


@urgent(
    "A column, the paths or another table give splits that were not kept",
    "Say which splits to use, and run again.",
)
def unused_splits(found: data.UnusedSplits) -> str:
    if found.column is None:
        tables = named(found.tables, "table")
        return f"The splits in {tables} are not used. {how_to_keep(found.options)}"
    sign = f"the column {found.column!r} looks like a split"
    if found.is_in_paths:
        sign = "the paths name splits"
    advice = f"set data.split_column to {found.column}"
    if not found.is_readable:
        advice = "add a column named split that holds train, val or test in every row"
    return (
        f"In {named(found.tables, 'table')}, {sign}, which calitune did not use. To keep your "
        f"splits, {advice}. If they are no splits, set data.split_column to null."
    )


@urgent("A label such as -1, which often means no label, is a class", kinds.CHECK_LABELS)
def placeholder_label(found: data.PlaceholderLabel) -> str:
    return (
        f"{len(found.ids):,} images have the label {found.label}, which often means no label, and "
        f"here is a class: {named(found.ids, 'file', 3)}. If it is none, empty those cells of the "
        "table, or leave the images out in the corrections."
    )


@urgent("One picture is in two splits, or has two labels", "Check the copies, and run again.")
def duplicates(found: data.Duplicates) -> str:
    listed = named((abridge(same, 4, " = ") for same in found.copies), "picture", 20, "; ")
    if found.differ_in == "split":
        return f"The same picture is in two splits, which flatters the scores: {listed}. {RESPLIT}"
    return f"The same picture has two labels, so one is wrong: {listed}."


@urgent("Images that look like one subject are in two splits", kinds.KEEP_GROUPS)
def near_duplicates(found: data.NearDuplicates) -> str:
    listed = named((" ≈ ".join(group) for group in found.groups), "group", 20, "; ")
    return (
        f"{found.judged:,} of the {found.total:,} validation and held-out images look like an "
        f"image in another split, which flatters the scores: {listed}. {RESPLIT}"
    )


@urgent("A class has too few groups to keep each in one split", kinds.MORE_SUBJECTS)
def too_few_groups(found: data.TooFewGroups) -> str:
    classes = abridge(f"{name!r} has {count}" for name, count in found.classes.items())
    return (
        f"A class needs {found.needed} groups of related images to be split by group, and "
        f"{classes}. Such a class was split image by image, so its scores are too good. Add images "
        "of other subjects, or from other sittings. If these images are not related, set "
        "data.group_by to none."
    )


@urgent(
    "`calitune evaluate` was given a class that the bundle lacks",
    "Train a model that knows the new classes.",
)
def unknown_classes(found: held_out.UnknownClasses) -> str:
    classes = (
        f"{name!r} ({escaped:,} of {rows:,} images escape referral)"
        for name, (escaped, rows) in found.counts.items()
    )
    misspellings = (
        f" {name!r} looks like a misspelling of {known!r}: if so, rename it."
        for name, known in found.misspelt.items()
    )
    return (
        f"The bundle does not know the class {abridge(classes, 30)}. Those that escape count as "
        "wrong decisions, and the other scores are of the known classes "
        f"alone.{''.join(misspellings)}"
    )


@urgent(
    "The held-out images fit the known classes significantly worse than validation's, or many lie "
    "far from all (out of distribution): the test of drift that `predict` applies",
    "Find out how the held-out images differ from the others.",
    recalibrating_helps=True,
)
def unfamiliar_images(found: held_out.UnfamiliarImages) -> str:
    return f"The held-out images have drifted: {found.drift}"


@urgent("A subgroup does significantly worse than the other held-out images", kinds.INVESTIGATE)
def subgroup_gap(found: held_out.SubgroupGap) -> str:
    gaps = []
    for gap in found.gaps:
        value = "a rare value" if gap.value is None else repr(gap.value)
        figures = (f"{name} is {measured(figure)}" for name, figure in gap.figures.items())
        gaps.append(f"Where {gap.column!r} is {value}, {' and '.join(figures)}.")
    return (
        f"Some subgroups do significantly worse than other held-out images. {abridge(gaps, 5, ' ')}"
        " Another mix of classes can cause this too."
    )


@urgent("No confidence reaches the target accuracy", kinds.LABEL_MORE, recalibrating_helps=True)
def referral_unsupported(found: validation.ReferralUnsupported) -> str:
    return (
        f"On {rows_of(found.sample)}, even the most confident predictions fall short of "
        f"{target(found.target)} accuracy, so everything is referred. That takes a better model, "
        "or a lower target."
    )


@urgent("`calitune recalibrate` shifted the probabilities without labels", recalibrating_helps=True)
def thresholds_unchecked(found: validation.ThresholdsUnchecked) -> str:
    text = (
        "The probabilities were shifted to other prevalences without labels, so the thresholds "
        "for referral and for the prediction sets are no longer checked."
    )
    if found.moved_sensitivity:
        text += " The sensitivity threshold moved with them, and flags the same images."
    if found.unshifted:
        text += (
            f" {found.unshifted:,} labels were not shifted: the bundle does not know their old "
            "prevalences."
        )
    return text
