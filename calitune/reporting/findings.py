"""Every kind of finding, and which findings a reader sees first.

Each folder raises its own findings. Their kinds are listed here, so that rewording or reranking
one retrains nothing.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from calitune.calibration.rules import RULES
from calitune.core.records import Finding
from calitune.evaluation.stored import Evaluation

Severity = Literal["urgent", "warning", "information"]


class Kind(NamedTuple):
    severity: Severity
    meaning: str


# Findings are shown in this order. `python -m scripts.reference` updates the docs.
_MEANINGS: dict[Severity, dict[str, str]] = {
    "urgent": {
        "no_better_than_chance": (
            "True classes get no more probability than shuffled labels would, within 3 standard "
            "deviations; or NLL falls for ever as the temperature grows"
        ),
        "ambiguous_layout": "The folders that were taken for classes may not be the classes",
        "mask_like": "Some images look like segmentation masks",
        "target_missed": (
            "A held-out figure is significantly below its target, or the sensitivity rule has a "
            "specificity under 20%"
        ),
        "class_never_predicted": (
            "No held-out image gets a class that some have, and 5 or more of its images were missed"
        ),
        "errors_escape_referral": (
            "A class is missed without referral over twice as often as the target accuracy allows"
        ),
        "group_overlap": "A group, or a DICOM patient, is in two splits",
        "unused_splits": "A column, the paths or another table give splits that were not kept",
        "placeholder_label": "A label such as -1, which often means no label, is a class",
        "duplicates": "One picture is in two splits, or has two labels",
        "near_duplicates": "A resized or recompressed copy seems to be in two splits",
        "unknown_classes": "`calitune evaluate` was given a class that the bundle lacks",
        "unfamiliar_images": (
            "The held-out images fit the known classes significantly worse than validation's, or "
            "many lie far from all (out of distribution): the test of drift that `predict` applies"
        ),
        "subgroup_gap": "A subgroup does significantly worse than the other held-out images",
        "referral_unsupported": "Validation cannot support the target accuracy",
        "thresholds_unchecked": "`calitune recalibrate` shifted the probabilities without labels",
    },
    "warning": {
        "unused_groups": "A column seems to name patients or other groups, and is not used as such",
        "large_group": "One group holds most images, or has a name such as `NA`",
        "flat_pictures": "Some pictures have next to no contrast after decoding",
        "unlike_files": "Some files are stored unlike the training files, and would be referred",
        "linked_folders": "DVC will not notice changes inside linked folders",
        "unlearnable_labels": "No training image has a label, or none is known to be without it",
        "suspect_labels": "The audit estimates that 1% of the labels or more are wrong",
        "below_probe": (
            "The fine-tune is significantly worse than the probe, on validation or held-out images"
        ),
        "feature_drift": "Too high a learning rate wrecked pretrained backbone stages",
        "forgetting": "The fine-tuned backbone has lost what it knew",
        "bn_collapse": "BatchNorm's running statistics do not fit the data",
        "small_validation": (
            "Validation has under 200 rows or groups. The message gives the override that "
            "cross-validates"
        ),
        "class_absent": "Validation lacks the classes named",
        "label_too_rare": (
            "Validation has under 5 images with a label, or without it, so the label was not fitted"
        ),
        "sensitivity_unsupported": "Validation cannot support the target sensitivity",
        "sensitivity_assumed": (
            "The positives lie in so few groups that the threshold assumes normal log odds"
        ),
        "calibration_hurt": "Calibration raised held-out NLL; the message says whether by chance",
    },
    "information": {
        "self_training": "Whether unlabelled images were learnt from, and what that gained",
        "temperature_unidentified": "Validation has no mistake",
        "coverage_unsupported": "Validation cannot support the prediction sets' target coverage",
        "held_out_moved": (
            "Copies, a rare class or a tiny data set moved images into or out of the held-out set"
        ),
        "small_held_out": "The held-out set has under 200 rows or groups",
    },
}
KINDS = {
    code: Kind(severity, meaning)
    for severity, meanings in _MEANINGS.items()
    for code, meaning in meanings.items()
}

# What a finding asks of a person, in the words of the answer. Its message has the particulars.
_CODES_BY_ACTION = {
    "Check that the classes and labels were read as you meant, and run again.": (
        "no_better_than_chance ambiguous_layout placeholder_label unlearnable_labels"
    ),
    "Check the images that look wrong, and run again.": "mask_like flat_pictures unlike_files",
    "Keep related images in one split, and run again: the scores may be too good.": (
        "group_overlap unused_groups large_group"
    ),
    "Say which splits to use, and run again.": "unused_splits",
    "Leave out the copied images, and run again: the scores may be too good.": (
        "duplicates near_duplicates"
    ),
    "Correct the labels that look wrong, and run again.": "suspect_labels",
    "Label more images, and run again.": (
        "target_missed referral_unsupported small_validation calibration_hurt"
    ),
    "Label more images of the classes that fall short, and run again.": (
        "class_never_predicted errors_escape_referral class_absent label_too_rare "
        "sensitivity_unsupported sensitivity_assumed"
    ),
    "Train a model that knows the new classes, and run again.": "unknown_classes",
    "Find out why some images do worse than others.": "unfamiliar_images subgroup_gap",
}
ACTIONS = {code: action for action, codes in _CODES_BY_ACTION.items() for code in codes.split()}
# Those that recalibration may answer, where the model cannot be trained again.
NEW_THRESHOLDS = {
    *("target_missed", "calibration_hurt", "class_never_predicted", "errors_escape_referral"),
    *("referral_unsupported", "sensitivity_unsupported", "sensitivity_assumed"),
    *("thresholds_unchecked", "unfamiliar_images"),
}


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """The most severe first. A code that only another release knows comes last."""
    places = {code: place for place, code in enumerate(KINDS)}
    return sorted(findings, key=lambda finding: places.get(finding.code, len(places)))


def needing_action(evaluation: Evaluation, findings: Iterable[Finding]) -> list[Finding]:
    """The findings that bear on the bundled model and that a person can act on, ranked."""
    assessment = evaluation.regimes[evaluation.chosen]
    idle = {code for code, kind in KINDS.items() if kind.severity == "information"}
    if not (assessment.test and assessment.test.calibration_verdict.verdict == "worse"):
        idle.add("calibration_hurt")
    if not RULES[assessment.targets.rule].targets_sensitivity:
        idle |= {"sensitivity_unsupported", "sensitivity_assumed"}
        targets = evaluation.shipped.targets if evaluation.shipped else {}
        if all(each.verdict != "missed" for name, each in targets.items() if name != "sensitivity"):
            idle.add("target_missed")
    unused = set(evaluation.regimes) - {evaluation.chosen}
    return ranked(f for f in findings if f.code not in idle and f.regime not in unused)
