"""The description saved beside a model's weights: enough to rebuild it with no network."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from calitune.core.files import check_format, read_json, write_json

FORMAT = 1
CARD = "model.json"
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class BackboneSpec:
    name: str  # LIBRARY:NAME
    size: int  # the side that the network sees: the pictures', rounded to whole patches
    mean: list[float]
    std: list[float]
    config: dict[str, Any] = field(default_factory=dict)  # what its library needs to rebuild it


@dataclass(frozen=True)
class Card:
    backbone: BackboneSpec
    pretrained: bool
    classes: list[str]
    head_width: int = 0  # hidden units; 0 is a linear head
    head_dropout: float = 0.0
    groupnorm: bool = False
    training: dict[str, Any] = field(default_factory=dict)  # settings, with each `auto` resolved

    def save(self, folder: Path) -> None:
        write_json(folder / CARD, {"format": FORMAT, **asdict(self)}, exact=True)

    @classmethod
    def load(cls, folder: Path) -> "Card":
        values = read_json(folder / CARD)
        check_format(values.pop("format"), FORMAT, folder)
        return cls(**values | {"backbone": BackboneSpec(**values["backbone"])})
