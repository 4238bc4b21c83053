"""One training step, and the optimizer that takes it."""

import math
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from calitune.core.shape import Shape
from calitune.core.split import Split
from calitune.finetune import batchnorm, processes
from calitune.finetune.augment import augment
from calitune.finetune.learning_rates import peak_learning_rates
from calitune.finetune.recipe import Recipe
from calitune.finetune.transforms import Transforms
from calitune.network.classifier import Classifier
from calitune.network.device import send

MAX_GRADIENT_NORM = 1.0
PIXELS_PER_PART = 420_000  # eight pictures of 224 px


class Trainer:
    """Holds a model and an optimizer that has exactly the model's trainable parameters."""

    def __init__(self, model: Classifier, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        self.stages = model.stages()
        self.peaks = peak_learning_rates(model, recipe.lr_scheme, recipe.base_lr, recipe.decay)
        self.runner: nn.Module = model
        self.open: set[int] = set()
        batchnorm.check_batch_size(model, recipe.policy, recipe.batch_size // processes.count())
        self.frozen = batchnorm.frozen_parameters(model, recipe.policy)
        model.requires_grad_(False)
        self.optimizer = _optimizer(recipe)
        self._transforms = cache(partial(Transforms, recipe.augment))

    def open_stages(self, stages: range) -> None:
        """Unfreeze these backbone stages. Those already unfrozen keep their optimizer state."""
        new = [index for index in stages if index not in self.open]
        for index in new:
            groups: dict[tuple[float, float], list[Tensor]] = {}
            for name, parameter in self.stages[index].parameters.items():
                if parameter not in self.frozen:
                    is_matrix = parameter.ndim > 1 and name.endswith("weight")
                    weight_decay = self.recipe.weight_decay if is_matrix else 0.0
                    settings = self.peaks[name], weight_decay
                    groups.setdefault(settings, []).append(parameter.requires_grad_())
            for (peak, weight_decay), parameters in groups.items():
                self.optimizer.add_param_group(
                    {"params": parameters, "lr": peak, "peak": peak, "weight_decay": weight_decay}
                )
        self.open.update(new)
        batchnorm.set_training_mode(self.model, self.recipe.policy)
        if new and processes.count() > 1:
            self.runner = self.model  # lets go of the old wrapper, which knows fewer parameters
            self.runner = DistributedDataParallel(self.model, find_unused_parameters=True)

    def step(self, train: Split, rows: np.ndarray, draws: Tensor, lr_factor: float) -> Tensor:
        """Train on one batch. Returns this process's summed loss and hits, still on the device."""
        recipe, device, task = self.recipe, self.model.device, self.model.card.task
        mine = slice(processes.rank(), None, processes.count())
        batch = train.batch(rows[mine])
        if recipe.augment:
            seeds = (draws[mine, -1] * 2**24).long().tolist()
            batch = self._transforms(Shape.of(batch.shape[1:]))(batch, seeds)
        pictures = send(batch, device)
        targets = send(train.targets[rows[mine]], device)
        pictures = augment(pictures, send(draws[mine], device), recipe.flips, recipe.shift)
        parts = []
        for part, own in zip(
            *(each.tensor_split(self._parts(len(pictures))) for each in (pictures, targets)),
            strict=True,
        ):
            with self.autocast():
                logits = self.runner(part).float()
            loss = task.training_loss(logits, own, recipe.label_smoothing)
            # DistributedDataParallel averages over processes, whose parts may differ in size.
            (loss * processes.count() / len(rows)).backward()
            parts.append(logits.detach())
        logits = torch.cat(parts)
        if recipe.clip_gradients:
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * lr_factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        unsmoothed = task.training_loss(logits, targets, 0.0)  # as validation's
        return torch.stack([unsmoothed, task.hits(logits, targets).sum().float()])

    def _parts(self, count: int) -> int:
        """Into how many parts a batch is cut, whose gradients are summed.

        On a CPU, large pictures' activations would take gigabytes, and be mapped anew at each step.
        """
        is_whole = batchnorm.uses_batch_statistics(self.model, self.recipe.policy)
        if is_whole or self.model.device.type != "cpu" or processes.count() > 1:
            return 1
        return min(count, math.ceil(count * self.model.size.area / PIXELS_PER_PART))

    def autocast(self, enabled: bool = True) -> torch.autocast:
        enabled = enabled and self.recipe.precision == "bfloat16"
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=enabled)

    def state(self, with_optimizer: bool = True) -> dict[str, Tensor]:
        """The model's and the optimizer's tensors, for a checkpoint."""
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        if not with_optimizer:
            return tensors
        for name, parameter in self.model.named_parameters():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                tensors[f"{key}/{name}"] = value
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        parameters = dict(self.model.named_parameters())
        weights = {}
        for entry, value in tensors.items():
            key, name = entry.split("/")
            if key == "model":
                weights[name] = value
                continue
            # Fused optimizers need their state in the parameter's own memory layout.
            like = parameters[name] if value.ndim else parameters[name].new_empty(())
            self.optimizer.state[parameters[name]][key] = torch.empty_like(like).copy_(value)
        self.model.load_state_dict(weights)


def _optimizer(recipe: Recipe) -> torch.optim.Optimizer:
    """An optimizer with no parameters yet: `open_stages` adds them."""
    empty: list[dict] = [{"params": [], "peak": 0.0}]
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(empty, momentum=0.9, nesterov=True, fused=True)
    else:
        optimizer = torch.optim.AdamW(empty, betas=(0.9, 0.95), fused=True)
    optimizer.param_groups.clear()
    return optimizer
