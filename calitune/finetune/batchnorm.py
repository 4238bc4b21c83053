"""The BatchNorm policy: what a fine-tune does with layers that were fitted to other images.

A BatchNorm layer normalises by running statistics, then applies a learnt scale and shift. A few
hundred images estimate those statistics worse than pretraining did, and tiny batches worse still.
"""

import copy
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from calitune.core.errors import CalituneError
from calitune.core.split import Split
from calitune.network.classifier import Classifier, Part
from calitune.network.device import send
from calitune.network.norms import BatchNorm, GroupNormAct, batch_norms, swap_in_groupnorm
from calitune.network.taps import hooked

ENOUGH_IMAGES = 10_000  # from here on, the training images' own statistics pay
SAMPLE_PIXELS = 2**21  # that the layers are fitted to before the first step: 512 images of 64 px


@dataclass(frozen=True)
class Policy:
    updates_statistics: bool
    trains_scale_and_shift: bool
    # Either of these changes the features, so the probe's head must be solved again.
    before_first_step: Literal["estimate statistics", "convert to GroupNorm"] | None


POLICIES = {
    "train": Policy(True, True, "estimate statistics"),
    "frozen_stats": Policy(False, True, None),
    "frozen": Policy(False, False, None),
    "groupnorm": Policy(False, True, "convert to GroupNorm"),
}


def automatic_policy(pretrained: bool, images: int) -> str:
    return "frozen_stats" if pretrained and images < ENOUGH_IMAGES else "train"


def safe_policy(pretrained: bool) -> str:
    """A policy that uses no batch statistics, to suggest for a run whose statistics went wrong."""
    return "frozen_stats" if pretrained else "groupnorm"


def uses_batch_statistics(model: nn.Module, policy: Policy) -> bool:
    return policy.updates_statistics and bool(batch_norms(model))


def learning_rate_factor(model: nn.Module, policy: Policy, steps: float) -> float:
    """A multiplier from 1 to 4, since a short run needs larger steps to adapt to new statistics.

    It falls with the square root of `steps`, which is how far the weights drift.
    """
    if not uses_batch_statistics(model, policy):
        return 1
    return min(4, max(1, math.sqrt(5000 / max(1, steps))))


def check_batch_size(model: nn.Module, policy: Policy, batch_size: int) -> None:
    if uses_batch_statistics(model, policy) and batch_size < 2:
        raise CalituneError(
            "finetune.bn_policy train needs a finetune.batch_size of 2 or more for each process. "
            "For tiny batches use frozen or groupnorm."
        )


def prepare(
    model: Classifier, policy: Policy, training: Split, stages: list[Part], keeps_head: bool
) -> bool:
    """Re-estimate the statistics of `stages`, or swap in GroupNorm. True if features changed."""
    if not policy.before_first_step or not batch_norms(model):
        return False
    sample = training.sample(max(16, SAMPLE_PIXELS // model.size.area))
    images = send(sample.batch(), model.device)
    if policy.before_first_step == "convert to GroupNorm":
        convert_to_groupnorm(model, images)
    elif keeps_head:  # a random head has nothing to lose when the statistics change
        estimate_statistics(model, _norms_of(model, stages), images)
    else:
        return False
    return True


def frozen_parameters(model: nn.Module, policy: Policy) -> set[Tensor]:
    """Every kind of norm layer's scales and shifts, if they stay frozen while a stage trains."""
    if policy.trains_scale_and_shift:
        return set()
    # By name, since libraries have classes of their own for LayerNorm and its kin.
    norms = (m for m in model.modules() if isinstance(m, BatchNorm) or "Norm" in type(m).__name__)
    return {p for norm in norms for p in norm.parameters(recurse=False) if p.squeeze().ndim <= 1}


def set_training_mode(model: nn.Module, policy: Policy) -> None:
    """`model.train()`, but BatchNorm stays in eval mode if the policy or its stage is frozen."""
    model.train()
    for norm in batch_norms(model).values():
        is_learning = all(parameter.requires_grad for parameter in norm.parameters())
        norm.training = policy.updates_statistics and is_learning


@torch.no_grad()
def estimate_statistics(model: nn.Module, norms: list[BatchNorm], images: Tensor) -> None:
    """Replace the running statistics of `norms` by those of `images`."""
    momenta = [norm.momentum for norm in norms]
    model.eval()
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
    model(images)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.training, norm.momentum = False, momentum


@torch.no_grad()
def convert_to_groupnorm(model: Classifier, images: Tensor) -> None:
    """Replace BatchNorm by GroupNorm, scaled and shifted to the old output's mean and deviation.

    The swap alone ruins a pretrained network. Layers are fitted in the order of one forward pass,
    each on the input that the layers fitted before it really give, so errors do not pile up.
    """
    wanted = {}

    def record(name: str, old: BatchNorm, inputs: tuple[Tensor]) -> None:
        y = nn.functional.batch_norm(
            inputs[0], old.running_mean, old.running_var, old.weight, old.bias, eps=old.eps
        )
        wanted[name] = torch.std_mean(y, (0, 2, 3))

    def fit(name: str, new: GroupNormAct, inputs: tuple[Tensor]) -> None:
        y = nn.functional.group_norm(inputs[0], new.num_groups, eps=new.eps)
        std, mean = torch.std_mean(y, (0, 2, 3))
        old_std, old_mean = wanted[name]
        new.weight.copy_(new.weight.sign() * old_std / std.clamp_min(1e-3))
        new.bias.copy_(old_mean - new.weight * mean)

    model.update_card(groupnorm=True)
    if not model.card.pretrained:
        swap_in_groupnorm(model)
        return
    model.eval()
    names = [name for name, m in batch_norms(model).items() if isinstance(m, nn.BatchNorm2d)]
    with hooked(model, names, record, before=True):
        model(images)
    swap_in_groupnorm(model)
    with hooked(model, names, fit, before=True):
        model(images)


@torch.no_grad()
def logits_with_batch_statistics(
    model: Classifier, split: Split, batch_size: int, frozen_stages: int
) -> np.ndarray:
    """Logits with BatchNorm in training mode: shuffled batches use their own statistics.

    Where these logits are far better than the usual ones, the running statistics are wrong.
    """
    model = copy.deepcopy(model).eval()  # a copy, since this moves the running statistics
    for norm in _norms_of(model, model.stages()[frozen_stages:]):
        norm.training = True
    logits = np.empty((len(split), len(model.card.classes)))
    order = np.random.default_rng(0).permutation(len(split))
    for rows in np.array_split(order, max(1, len(split) // batch_size)):
        logits[rows] = model(send(split.batch(rows), model.device)).cpu().numpy()
    return logits


def _norms_of(model: nn.Module, stages: list[Part]) -> list[BatchNorm]:
    owners = {name.rpartition(".")[0] for stage in stages for name in stage.parameters}
    return [norm for name, norm in batch_norms(model).items() if name in owners]
