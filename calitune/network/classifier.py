"""A backbone and a head: from uint8 pictures to logits, and to and from disk."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from calitune.core.errors import CalituneError
from calitune.core.files import atomic
from calitune.dataset.store import DatasetInfo
from calitune.network.backbones import create_backbone, rebuild_backbone
from calitune.network.backbones.base import Backbone, first_line
from calitune.network.card import WEIGHTS, Card
from calitune.network.heads import new_head
from calitune.network.norms import batch_norms, swap_in_groupnorm
from calitune.params.model import ModelParams

BODY_STAGES = 4


@dataclass(frozen=True)
class Part:
    """A stage or a layer."""

    name: str
    parameters: dict[str, nn.Parameter]


class Classifier(nn.Module):
    """Maps pictures (N, side, side, 3), as `prepare` stores them, to logits (N, K)."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, card: Card) -> None:
        super().__init__()
        self.backbone, self.card = backbone, card
        self.update_statistics = False
        for name, values in {"mean": card.backbone.mean, "std": card.backbone.std}.items():
            self.register_buffer(name, 255 * torch.tensor(values), persistent=False)
        self.head: nn.Module = nn.Identity()
        self.eval()
        size = card.backbone.size
        try:
            with torch.no_grad():
                self.width = self.features(torch.zeros(1, size, size, 3)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise CalituneError(
                f"{card.backbone.name} cannot take images of {size} px ({first_line(error)}). "
                "Set data.image_size to the size that it was trained at."
            ) from None
        self.replace_head(card.head_width, card.head_dropout)

    @classmethod
    def create(cls, params: ModelParams, info: DatasetInfo, seed: int) -> Self:
        torch.manual_seed(seed)
        size = info.preprocessing.size
        backbone = create_backbone(params.backbone, params.weights, size)
        if (rounded := backbone.spec.size) != size:
            print(
                f"Images go from {size} to {rounded} px, a whole number of patches.",
                file=sys.stderr,
            )
        return cls(backbone, Card(backbone.spec, params.weights != "random", info.classes))

    def features(self, pictures: Tensor) -> Tensor:
        x = ((pictures.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        if x.shape[-1] != self.card.backbone.size:
            x = nn.functional.interpolate(x, self.card.backbone.size, mode="bilinear")
        return self.backbone(x)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.head(self.features(pictures))

    def train(self, mode: bool = True) -> Self:
        """As for any module, but the BatchNorm policy holds, and frozen layers stay frozen."""
        super().train(mode)
        for norm in batch_norms(self).values():
            learning = all(p.requires_grad for p in norm.parameters())
            norm.training = mode and self.update_statistics and learning
        return self

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def describe(self, **changes: Any) -> None:
        self.card = replace(self.card, **changes)

    def replace_head(self, width: int, dropout: float) -> None:
        head = new_head(self.width, len(self.card.classes), width, dropout)
        self.head = head.to(self.device).train(self.training)
        self.describe(head_width=width, head_dropout=dropout)

    def stages(self) -> list[Part]:
        """The stem, at most four stages, and the head. More groups than four are merged evenly."""
        stem, *groups = self.backbone.groups(coarse=True)
        runs = np.array_split(range(len(groups)), BODY_STAGES)
        merged = [[name for i in run for name in groups[i]] for run in runs if len(run)]
        return self._parts("stage", [stem, *merged])

    def layers(self) -> list[Part]:
        """The stem or embeddings, each block, and the head."""
        return self._parts("block", self.backbone.groups(coarse=False))

    def _parts(self, word: str, groups: list[list[str]]) -> list[Part]:
        names = ["stem", *(f"{word}{i}" for i in range(1, len(groups)))]
        everything = dict(self.named_parameters())
        members = [[f"backbone.net.{name}" for name in group] for group in groups]
        parts = [
            Part(name, {key: everything[key] for key in keys})
            for name, keys in zip(names, members, strict=True)
        ]
        return [*parts, Part("head", dict(self.head.named_parameters("head")))]

    def save(self, folder: Path) -> None:
        with atomic(folder) as scratch:
            self.card.save(scratch)
            (scratch / WEIGHTS).write_bytes(serialise(self.state_dict()))

    @classmethod
    def load(cls, folder: Path) -> Self:
        card = Card.load(folder)
        model = cls(rebuild_backbone(card.backbone), card)
        if card.groupnorm:
            swap_in_groupnorm(model)
        try:
            model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise CalituneError(f"{folder / WEIGHTS} is damaged: {first_line(error)}") from None
        return model.eval()


def serialise(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Bytes for Python to write, so that a full disk is an ordinary OSError."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata)
