"""What a kind of finding consists of: its severity, meaning, wording and next step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_type_hints

from calitune.core.facts import Facts

Severity = Literal["urgent", "warning", "information"]
Wording = TypeVar("Wording", bound=Callable[[Any], str])

# Next steps, in the words of the answer that opens the report. The message has the particulars.
CHECK_LABELS = "Check that the classes and labels were read as you meant, and run again."
CHECK_IMAGES = "Check the images that look wrong, and run again."
KEEP_GROUPS = "Keep related images in one split, and run again: the scores may be too good."
MORE_SUBJECTS = "Add images of more subjects, and run again."
LABEL_MORE = "Label more images, about as many again as you have."
LABEL_CLASSES = "Label more images of the classes that fall short, about as many again."
RETRAIN = "Fine-tune again with safer settings."
INVESTIGATE = "Find out why some images do worse than others."


@dataclass(frozen=True)
class Kind:
    severity: Severity
    meaning: str  # for the manual, which `python -m scripts.reference` updates
    wording: Callable[[Any], str]
    step: str | None
    recalibrating_helps: bool  # where the model cannot be trained again


REGISTERED: dict[str, Kind] = {}


def kind(
    severity: Severity, meaning: str, step: str | None = None, recalibrating_helps: bool = False
) -> Callable[[Wording], Wording]:
    """Register a function that words the subclass of `Facts` that its argument `found` takes."""

    def register(wording: Wording) -> Wording:
        facts: type[Facts] = get_type_hints(wording)["found"]
        REGISTERED[facts.own_code()] = Kind(severity, meaning, wording, step, recalibrating_helps)
        return wording

    return register
