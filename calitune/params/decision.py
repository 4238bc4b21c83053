"""The `decision` section of params.yaml."""

from collections.abc import Sequence

from calitune.core.errors import CalituneError
from calitune.params.section import OptionalText, Section, Share


class DecisionParams(Section):
    target_accuracy: Share = 0.95
    coverage: Share = 0.9
    target_sensitivity: Share = 0.95
    positive_class: OptionalText = None

    def check_classes(self, classes: Sequence[str]) -> None:
        """Refuse settings that do not suit these classes."""
        name = self.positive_class
        if name is not None and len(classes) != 2:
            raise CalituneError(
                f"decision.positive_class is {name!r}, but it is for two classes and there are "
                f"{len(classes)}. Leave it unset."
            )
        if name is not None and name not in classes:
            raise CalituneError(
                f"decision.positive_class is {name!r}; it accepts {classes[0]!r} or {classes[1]!r}."
            )
