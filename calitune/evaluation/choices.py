"""What other targets, or no limit on referrals, would decide and miss, on validation."""

from calitune.core.outputs import Outputs
from calitune.decisions.fitting import CALIBRATORS
from calitune.decisions.stored import Calibration
from calitune.evaluation.shipped import DecidedRows
from calitune.evaluation.stored import Choice

TARGETS = (0.99, 0.95, 0.9, 0.8)


def choices_for(calibration: Calibration, val: Outputs) -> list[Choice]:
    """The policy in use, and one for each usual target with no limit. The strictest is first.

    A lower target that decides no more than a higher one is no choice, and is left out.
    """
    own = calibration.decision
    targets = sorted({own.target_accuracy, *TARGETS}, reverse=True)
    changes = [{"target_accuracy": target, "max_referred": None} for target in targets]
    decisions = [own.model_copy(update=change) for change in changes]
    choices: list[Choice] = []
    for decision in decisions if own in decisions else [*decisions, own]:
        refitted = calibration.replace(decision=decision)
        if decision != own:
            thresholds = CALIBRATORS[val.task.name].choose_thresholds(refitted, val)
            refitted = refitted.replace(thresholds=thresholds)
        rows = DecidedRows.of(refitted, val)
        missed, decided = rows.missed(), 1 - rows.referred.mean()
        is_lower = decision.target_accuracy < own.target_accuracy
        if is_lower and any(each.decided >= decided for each in choices):
            continue
        choices.append(
            Choice(
                target=decision.target_accuracy,
                max_referred=decision.max_referred,
                decided=decided,
                missed=missed.max(),
                label=int(missed.argmax()),
                is_in_use=decision == own,
            )
        )
    return choices
