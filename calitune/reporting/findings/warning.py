"""Findings that are worth acting on, in the order that they are shown."""

from functools import partial

from calitune.checks import facts as checks
from calitune.core.callers import caller
from calitune.core.errors import abridge
from calitune.core.task import MAIN_SCORE
from calitune.dataset import facts as data
from calitune.decisions import facts as validation
from calitune.decisions.facts import SMALL
from calitune.evaluation import facts as held_out
from calitune.reporting.findings import kinds
from calitune.reporting.findings.phrases import (
    how_to_keep,
    name_of,
    named,
    rows_of,
    size_of,
    target,
    trying,
)

warning = partial(kinds.kind, "warning")


@warning("A table that is not read seems to name patients or other groups", kinds.KEEP_GROUPS)
def unused_groups(found: data.UnusedGroups) -> str:
    return (
        f"The groups in {named(found.tables, 'table')} are not used. {how_to_keep(found.options)}"
    )


@warning("Answers were given for pictures that others have replaced", "Label the new pictures.")
def stale_answers(found: data.StaleAnswers) -> str:
    return (
        f"{len(found.ids):,} answers are not used, since their pictures were replaced or removed: "
        f"{named(found.ids, 'file', 5)}. They apply again if the pictures come back, under any "
        "name."
    )


@warning("One group holds most images, or has a name such as `NA`", kinds.KEEP_GROUPS)
def large_group(found: data.LargeGroup) -> str:
    name = repr(found.placeholder) if found.placeholder else f"of {named([found.example], 'file')}"
    return (
        f"The group {name} holds {found.images:,} of {found.total:,} images, which count as one "
        "patient or scene. If it stands for no group, empty those cells of data.group_column."
    )


@warning("Some pictures have next to no contrast after decoding", kinds.CHECK_IMAGES)
def flat_pictures(found: data.FlatPictures) -> str:
    ids = named(found.ids, "file", 5)
    text = f"{len(found.ids):,} of the pictures came out {found.fault}: {ids}. Look at them."
    if caller().trains:
        text += (
            " The contact sheet shows what the model sees; for files of more than 8 bits, check "
            "data.window and data.bands."
        )
    return text


@warning(
    "Some files are stored unlike the training files, and would be referred", kinds.CHECK_IMAGES
)
def unlike_files(found: data.UnlikeFiles) -> str:
    listed = named((f"{id} ({why})" for id, why in found.reasons.items()), "file", 3, "; ")
    return (
        f"{len(found.reasons):,} of the files are unlike the training files: {listed}. They are "
        "scored as they are, but prediction refers such files to a person."
    )


@warning("DVC will not notice changes inside linked folders")
def linked_folders(found: data.LinkedFolders) -> str:
    return (
        f"DVC does not look inside linked folders ({named(found.folders, 'folder')}), so it will "
        "not notice when their images change. Use real folders, or run `dvc repro --force` after a "
        "change."
    )


@warning("No training image has a label, or none is known to be without it", kinds.CHECK_LABELS)
def unlearnable_labels(found: data.UnlearnableLabels) -> str:
    labels = abridge(map(repr, found.labels))
    if found.never == "present":
        return (
            f"No training image has the label {labels}, so the model is without it. Add training "
            "images that have it."
        )
    return (
        f"No training image is known to be without {labels}, so the model will see it everywhere. "
        "If a blank cell means absent, set data.unknown_labels to absent; otherwise leave the "
        "label out."
    )


@warning(
    "The audit estimates that 1% of the labels or more are wrong",
    "Correct the labels that look wrong, and run again.",
)
def suspect_labels(found: checks.SuspectLabels) -> str:
    return (
        f"About {found.wrong:,} of the {found.labels:,} training and validation labels "
        f"({found.proportion:.0%}) look wrong, and up to {found.most:,} "
        f"({found.most / found.labels:.0%}) if the slips are between classes that look alike. "
        f"Check the top of {found.table}, and list those to relabel or leave out "
        f"{caller().how_to_correct}."
    )


@warning(
    "The fine-tune is significantly worse than the probe, on validation or held-out images",
    kinds.RETRAIN,
)
def below_probe(found: held_out.BelowProbe) -> str:
    probe, tuned = found.scores
    if found.split == "test":
        return (
            f"On held-out data the fine-tune is {100 * (probe - tuned):.1f} points below the "
            "probe, which is statistically significant. Suspect the learning rate or the BatchNorm "
            "policy."
        )
    return (
        f"The fine-tune's validation {MAIN_SCORE[found.task_name]}, {tuned:.1%}, is below the "
        f"probe's {probe:.1%}. The difference is statistically significant.{trying(found.advice)}"
    )


@warning("Too high a learning rate wrecked pretrained backbone stages", kinds.RETRAIN)
def feature_drift(found: checks.FeatureDrift) -> str:
    sign = {
        "similarity": f"the output of {found.stage} has a similarity of {found.value:.2f} to what "
        "it was (linear CKA, 1 is unchanged)",
        "weight change": f"the weights of {found.stage} moved by {found.value:.1f} times their own "
        "size",
    }[found.measure]
    return f"The learning rate wrecked pretrained features: {sign}.{trying(found.advice)}"


@warning("The fine-tuned backbone has lost what it knew", kinds.RETRAIN)
def forgetting(found: checks.Forgetting) -> str:
    return (
        "The backbone has lost what it knew: a fresh linear classifier reaches a validation "
        f"{MAIN_SCORE[found.task_name]} of {found.after:.0%} on its features, and of "
        f"{found.before:.0%} on the pretrained ones.{trying(found.advice)}"
    )


@warning("BatchNorm's running statistics do not fit the data", kinds.RETRAIN)
def bn_collapse(found: checks.BnCollapse) -> str:
    return (
        "BatchNorm's running statistics do not fit the data: validation loss is "
        f"{found.running_loss:.3g} with them, and {found.batch_loss:.3g} with each batch's own."
        + trying(found.advice)
    )


@warning(
    "Validation is too small to show a target, so its threshold is estimated", kinds.LABEL_MORE
)
def targets_estimated(found: validation.TargetsEstimated) -> str:
    unit = "images" if found.sample.groups is None else "groups"
    needs = []
    if found.more:
        needs.append(f"about {found.more:,} more {unit} for {target(found.target)} accuracy")
    if classes := [f"{more:,} more of {name!r}" for name, more in found.more_by_class.items()]:
        needs.append(f"at least {abridge(classes)} for the bound on misses")
    return (
        "The thresholds are estimated from the calibrated probabilities, since "
        f"{rows_of(found.sample)} do not yet show the targets. That would take "
        f"{', and '.join(needs)}."
    )


@warning(
    "Validation has under 200 rows or groups. The message gives the override that cross-validates",
    kinds.LABEL_MORE,
)
def small_validation(found: validation.SmallValidation) -> str:
    advice = ""
    if found.sample.source == "cross-validation":
        advice = " Every image that is not held out is in use already: label more."
    elif found.advice:
        advice = f" Cross-validation uses the training images too.{trying(found.advice)}"
    return (
        f"{name_of(found.sample)} has only {size_of(found.sample)}, so the temperature and the "
        f"thresholds are rough. {SMALL} independent rows or more would steady them.{advice}"
    )


@warning("Validation lacks the classes named", kinds.LABEL_CLASSES)
def class_absent(found: validation.ClassAbsent) -> str:
    return (
        f"{name_of(found.sample)} has no example of {abridge(map(repr, found.classes))}, so the "
        "temperature and the thresholds were chosen without seeing any."
    )


@warning(
    "Validation has under 5 images with a label, or without it, so the label was not fitted",
    kinds.LABEL_CLASSES,
)
def label_too_rare(found: validation.LabelTooRare) -> str:
    labels = (f"{name!r} (on {on:,} of {known:,})" for name, (on, known) in found.counts.items())
    fate = "keeps the shared temperature and is given from a probability of 0.5, whatever the rule"
    return (
        f"{name_of(found.sample)} has too few images to fit {abridge(labels)}: that takes "
        f"{found.needed} with a label and {found.needed} without. Such a label "
        f"{'stays as it was' if found.sample.source == 'site' else fate}."
    )


@warning("Validation is too small to show the target sensitivity", kinds.LABEL_CLASSES)
def sensitivity_unsupported(found: validation.SensitivityUnsupported) -> str:
    classes = abridge(f"{name!r} has {count:,}" for name, count in found.classes.items())
    result = "The threshold is only an estimate, and may flag many other images."
    if not any(found.classes.values()) and found.sample.source != "site":
        result = "So the sensitivity rule would flag every image, and refer it."
    return (
        f"{name_of(found.sample)} is too small to show {target(found.target)} sensitivity: that "
        f"takes {found.needed:,} independent images of a class, and {classes}. {result}"
    )


@warning(
    "Calibration raised held-out NLL; the message says whether by chance",
    kinds.LABEL_MORE,
    recalibrating_helps=True,
)
def calibration_hurt(found: held_out.CalibrationHurt) -> str:
    meaning = "which is not statistically significant and calls for no action."
    if found.is_significant:
        meaning = (
            "which is statistically significant. The temperature stays, since held-out data only "
            "judges. The images that chose it may be too few, or unlike these."
        )
    change = f"from {found.nll_before:.4f} to {found.nll_after:.4f}"
    return f"Calibration raised held-out NLL {change}, {meaning}"
