"""A backbone and a head: from uint8 pictures to logits, and to and from disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from calitune.core.card import CARD, WEIGHTS, Card
from calitune.core.dataset import DatasetInfo
from calitune.core.errors import CalituneError, reason
from calitune.core.files import atomic
from calitune.core.shape import Shape
from calitune.network.backbones import create_backbone, rebuild_backbone
from calitune.network.backbones.base import Backbone
from calitune.network.cpu_kernels import use_faster_kernels
from calitune.network.device import choose_device, layout_for, seeded, with_gradients
from calitune.network.heads import Standardise, new_head
from calitune.network.norms import swap_in_groupnorm
from calitune.network.params import ModelParams
from calitune.network.taps import find_taps, listening, maximum_of, mean_of

BODY_STAGES = 4


@dataclass(frozen=True)
class Part:
    """A named group of parameters: a backbone stage, a layer, or the head."""

    name: str
    parameters: dict[str, nn.Parameter]


class Classifier(nn.Module):
    """Maps pictures (N, H, W, 3), as `prepare` stores them, to logits (N, K).

    It does so in two steps, which callers may take apart: `embed`, then `classify`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, card: Card) -> None:
        super().__init__()
        self.backbone, self.card = backbone, card
        device = next(backbone.parameters()).device
        for name, values in {"mean": card.backbone.mean, "std": card.backbone.std}.items():
            self.register_buffer(name, 255 * torch.tensor(values, device=device), persistent=False)
        self.eval()
        with torch.no_grad():
            self.widths = [stage.shape[1] for stage in self.stage_features(self._black_and_white())]
        self.update_card(widths=self.widths)
        self.width = sum(self.widths) if card.features == "all" else self.widths[-1]
        self.standardise = nn.Identity() if card.is_plain else Standardise(self.width).to(device)
        self.replace_head(card.head_width, card.head_dropout)

    @classmethod
    @with_gradients()
    def create(cls, params: ModelParams, info: DatasetInfo, seed: int) -> Self:
        """On the CPU, with a random head on the last stage."""
        with seeded(seed):
            backbone = create_backbone(params, info.input_size)
            pretrained = params.weights != "random"
            card = Card(
                backbone=backbone.spec,
                pretrained=pretrained,
                classes=info.classes,
                task_name=info.task_name,
            )
            model = cls(backbone, card)
        taps, top_tap = model.find_taps()
        return model.rebuilt(taps=taps, top_tap=top_tap)

    @with_gradients()
    def rebuilt(self, **changes: object) -> Self:
        """A classifier with a changed card and a new head. It shares this one's backbone."""
        with seeded(0):
            return type(self)(self.backbone, self.card.replace(**changes))

    def stage_features(self, pictures: Tensor) -> list[Tensor]:
        """Each tap's mean, then the backbone's final features; each with its maximum, if asked."""
        card, has_maxima = self.card, self.card.pooling == "mean_max"
        top = [card.top_tap] if has_maxima and card.top_tap else []
        with listening(self.backbone, [*card.taps, *top]) as outputs:
            final = self.backbone(self.normalised(pictures))
        # At the end of the stem, a class token has not yet seen the image.
        means = [mean_of(outputs[tap], card.backbone, i > 0) for i, tap in enumerate(card.taps)]
        if not has_maxima:
            return [*means, final]
        maps = [
            *(outputs[tap] if i else None for i, tap in enumerate(card.taps)),
            outputs.get(card.top_tap or ""),
        ]
        pairs = zip([*means, final.float()], maps, strict=True)
        return [torch.cat([mean, *maximum_of(each, card.backbone)], dim=1) for mean, each in pairs]

    def embed(self, pictures: Tensor) -> Tensor:
        """(N, sum of `widths`): all stages' features concatenated, even if the head reads one."""
        return torch.cat(self.stage_features(pictures), dim=1)

    def head_input(self, embedded: Tensor) -> Tensor:
        return self.standardise(embedded[:, -self.width :])

    def classify(self, embedded: Tensor) -> Tensor:
        return self.head(self.head_input(embedded))

    def forward(self, pictures: Tensor) -> Tensor:
        if self.card.is_plain:
            return self.head(self.backbone(self.normalised(pictures)))
        return self.classify(self.embed(pictures))

    def normalised(self, pictures: Tensor) -> Tensor:
        """The pictures as the backbone takes them: normalised floats (N, 3, *size)."""
        if self.card.backbone.bgr:
            pictures = pictures.flip(3)
        x = ((pictures.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        if x.shape[2:] != self.size:
            x = nn.functional.interpolate(x, self.size, mode=self.card.backbone.resample)
        return x if layout_for(self.device) == torch.channels_last else x.contiguous()

    def _black_and_white(self) -> Tensor:
        black = torch.zeros(*self.size, 3, device=self.device)
        return torch.stack([black, black + 255])

    @property
    def size(self) -> Shape:
        return self.card.backbone.size

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @with_gradients()
    def place(self) -> Self:
        """Move to the device, in the layout and with the kernels that are fastest there."""
        self.to(choose_device())
        layout = layout_for(self.device)
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d):
                conv.weight.data = conv.weight.data.contiguous(memory_format=layout)
        use_faster_kernels(self.backbone)
        return self

    def update_card(self, **changes: object) -> None:
        self.card = self.card.replace(**changes)

    def replace_head(self, width: int, dropout: float) -> None:
        head = new_head(self.width, len(self.card.classes), width, dropout)
        self.head: nn.Module = head.to(self.device).train(self.training)
        self.update_card(head_width=width, head_dropout=dropout)

    def stages(self) -> list[Part]:
        """The stem, at most four backbone stages, and the head. More groups are merged evenly."""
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

    def find_taps(self) -> tuple[list[str], str | None]:
        """The card's `taps` and `top_tap`."""
        stages = [stage.parameters.values() for stage in self.stages()[:-1]]
        images = self.normalised(self._black_and_white())
        return find_taps(self.backbone, stages, images, self.card.backbone)

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        """Add the layers' version metadata, which our files lack and MNASNet demands."""
        versioned = self.state_dict()
        versioned.clear()
        versioned.update(state_dict)
        return super().load_state_dict(versioned, strict, assign)

    def save(self, folder: Path) -> None:
        with atomic(folder) as scratch:
            self.card.save(scratch / CARD)
            (scratch / WEIGHTS).write_bytes(serialise(self.state_dict()))

    @classmethod
    @with_gradients()
    def load(cls, folder: Path, card: Card | None = None) -> Self:
        """Load a saved model or a bundle's onto the CPU, with no download."""
        card = card or Card.load(folder / CARD)
        try:
            with seeded(0):  # or initialising the layers would advance the caller's RNG
                model = cls(rebuild_backbone(card.backbone), card)
        except CalituneError:
            raise
        except Exception as error:  # the architecture's own code, given values that it cannot use
            raise CalituneError(f"{folder / CARD} is damaged: {reason(error)}") from None
        if card.groupnorm:
            swap_in_groupnorm(model)
        try:
            model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise CalituneError(
                f"{folder / WEIGHTS} is damaged, or does not fit {CARD}: {reason(error)}"
            ) from None
        return model.eval()


def serialise(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The tensors as safetensors bytes. Python writes them, so a full disk is a plain OSError."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata)
