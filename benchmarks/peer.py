"""What people run instead of calitune, on a path,label,split table. It uses nothing of ours.

`tuned` is an expert's own loop: the head starts from a linear probe, BatchNorm's statistics stay
frozen, and AdamW trains every layer at 5e-4, or at 5e-5 in a network without BatchNorm. `fastai` is
that library's `fine_tune`. `bce` is a plain loop for labels that are joined by `|`: a new head, and
binary cross-entropy.

With `--seconds`, the epochs are those that fit in that time. Imports and the timed step that finds
them are not counted. A table without validation rows gives up a fifth of its training rows.
"""

import argparse
import csv
import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import (
    accuracy_score,
    average_precision_score,
    balanced_accuracy_score,
    roc_auc_score,
)
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, interpolate

BATCH = 32
FROZEN_EPOCH = 0.7  # of a full one: fastai still trains the norm layers
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FLIPS = {
    "mirror": lambda x: x.flip(-1),
    "upside_down": lambda x: x.flip(-2),
    "transpose": lambda x: x.mT,
}

Split = tuple[list[Path], Tensor]  # files and class indices


def read_table(table: Path) -> list[Split]:
    with table.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({name for row in rows for name in row["label"].split("|")} - {""})
    multi = any("|" in row["label"] for row in rows)

    def target(cell: str) -> object:
        return [float(c in cell.split("|")) for c in classes] if multi else classes.index(cell)

    if not any(row["split"] == "val" for row in rows):
        train = [row for row in rows if row["split"] == "train"]
        strata = ["" if multi else row["label"] for row in train]
        groups = [row.get("group", row["path"]) for row in train]
        for index in next(StratifiedGroupKFold(5).split(train, strata, groups))[1]:
            train[index]["split"] = "val"
    parts = [[row for row in rows if row["split"] == name] for name in ("train", "val", "test")]
    return [
        (
            [table.resolve().parent / row["path"] for row in part],
            torch.tensor([target(row["label"]) for row in part]),
        )
        for part in parts
    ]


class Network(nn.Module):
    def __init__(self, backbone: str, size: list[int], classes: int) -> None:
        super().__init__()
        self.size = size
        self.body = timm.create_model(backbone, pretrained=True, num_classes=0)
        self.head = nn.Linear(self.body.num_features, classes)
        self.mean, self.std = (
            255 * torch.tensor(self.body.pretrained_cfg[key], device=DEVICE)[:, None, None]
            for key in ("mean", "std")
        )

    def embed(self, pixels: Tensor) -> Tensor:
        x = (pixels - self.mean) / self.std
        if list(x.shape[-2:]) != self.size:
            x = interpolate(x, self.size, mode="bicubic")
        return self.body(x.contiguous(memory_format=torch.channels_last))

    @torch.no_grad()
    def embed_all(self, pixels: Tensor) -> Tensor:
        return torch.cat([self.embed(chunk) for chunk in pixels.split(64)])


@torch.no_grad()
def start_head(head: nn.Linear, x: Tensor, y: Tensor, val_x: Tensor, val_y: Tensor) -> None:
    centre, spread = x.mean(0), x.std(0).mean()
    best = math.inf
    for strength in (1e-3, 1e-2, 1e-1):
        solver = LogisticRegression(C=strength, max_iter=300)
        solver.fit(((x - centre) / spread).cpu(), y.cpu())
        weight, bias = (torch.tensor(v).to(x) for v in (solver.coef_, solver.intercept_))
        if len(weight) == 1:  # for two classes, scikit-learn gives the difference of the logits
            weight, bias = (torch.cat([-v, v]) / 2 for v in (weight, bias))
        weight, bias = weight / spread, bias - weight @ centre / spread
        if (loss := cross_entropy(val_x @ weight.T + bias, val_y).item()) < best:
            best, head.weight.data, head.bias.data = loss, weight, bias


def read_images(files: list[Path], largest: list[int]) -> Tensor:
    height, width = largest
    own = max(max(Image.open(file).size) for file in files[:50])
    size = (width, height) if own > min(largest) else (own, own)
    pixels = np.array([Image.open(file).convert("RGB").resize(size) for file in files])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).to(DEVICE)


def tuned(splits: list[Split], options: argparse.Namespace) -> dict:
    x, val_x, test_x = (read_images(files, options.size) for files, _ in splits)
    y, val_y, test_y = (labels.to(DEVICE) for _, labels in splits)
    net = Network(options.backbone, options.size, int(y.max()) + 1).eval()  # freezes BatchNorm
    net.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    start_head(net.head, net.embed_all(x), y, net.embed_all(val_x), val_y)
    seconds = train(net, x, y, partial(cross_entropy, label_smoothing=0.1), options)
    val, test = (net.head(net.embed_all(each)).detach() for each in (val_x, test_x))
    return {"train_seconds": seconds, "val": _scores(val, val_y)} | _scores(test, test_y)


def bce(splits: list[Split], options: argparse.Namespace) -> dict:
    (files, y), _, (test_files, test_y) = splits
    net = Network(options.backbone, options.size, y.shape[1]).train()
    net.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    loss = binary_cross_entropy_with_logits
    seconds = train(net, read_images(files, options.size), y.to(DEVICE), loss, options)
    scores = net.head(net.eval().embed_all(read_images(test_files, options.size))).detach().cpu()
    precision = average_precision_score(test_y, scores)
    return {"train_seconds": seconds, "mean_average_precision": precision}


def train(
    net: Network, x: Tensor, y: Tensor, loss_of: Callable[..., Tensor], options: argparse.Namespace
) -> float:
    """Train with AdamW, warm-up and cosine annealing. Returns the seconds that it took."""
    has_batchnorm = any(isinstance(layer, nn.BatchNorm2d) for layer in net.modules())
    rate = options.rate or (5e-4 if has_batchnorm else 5e-5)
    optimizer = torch.optim.AdamW(net.parameters(), rate, weight_decay=0.01, fused=True)
    count = min(BATCH, len(x))
    per_epoch = len(x) // count
    steps = max(2, round(options.epochs * per_epoch))
    rise = max(1, steps // 10)

    def factor(step: int) -> float:
        fall = math.cos(math.pi / 2 * max(0, step - rise) / (steps - rise)) ** 2
        return min((step + 1) / rise, fall)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    start = time.perf_counter()
    orders = [torch.randperm(len(x))[: per_epoch * count] for _ in range(steps // per_epoch + 1)]
    for rows in torch.cat(orders).to(DEVICE).view(-1, count)[:steps]:
        batch = x[rows]
        for flip in options.flips:
            flipped = torch.rand(count, 1, 1, 1, device=DEVICE) < 0.5
            batch = torch.where(flipped, FLIPS[flip](batch), batch)
        loss = loss_of(net.head(net.embed(batch)), y[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    loss.item()  # waits for a GPU
    return time.perf_counter() - start


def fastai(splits: list[Split], options: argparse.Namespace) -> dict:
    from fastai.vision import all as vision

    (train, y), (val, val_y), (test, test_y) = splits
    labels = dict(zip(train + val, torch.cat([y, val_y]).tolist(), strict=True))
    flips = [vision.Dihedral(p=1) if "transpose" in options.flips else vision.Flip()]
    loaders = vision.DataBlock(
        blocks=(vision.ImageBlock, vision.CategoryBlock),
        get_y=lambda file: labels[file],
        splitter=vision.IndexSplitter(range(len(train), len(labels))),
        item_tfms=vision.Resize(tuple(options.size), method="squish"),
        batch_tfms=flips if options.flips else [],
    ).dataloaders(train + val, bs=min(BATCH, len(train)), num_workers=0)
    learner = vision.vision_learner(loaders, options.backbone)
    with learner.no_bar(), learner.no_logging():
        start = time.perf_counter()
        learner.fine_tune(int(options.epochs))
        seconds = time.perf_counter() - start
        val_logits, logits = (
            learner.get_preds(dl=loaders.test_dl(files), act=nn.Identity())[0].as_subclass(Tensor)
            for files in (val, test)
        )
    return {"train_seconds": seconds, "val": _scores(val_logits, val_y)} | _scores(logits, test_y)


def _scores(scores: Tensor, labels: Tensor) -> dict[str, float]:
    truth, guesses = labels.tolist(), scores.argmax(1).tolist()
    figures = {
        "accuracy": accuracy_score(truth, guesses),
        "balanced_accuracy": balanced_accuracy_score(truth, guesses),
        "nll": cross_entropy(scores, labels).item(),
    }
    if scores.shape[1] == 2:
        rare = int(labels.float().mean() < 0.5)
        pair = (labels == rare).cpu(), (scores[:, rare] - scores[:, 1 - rare]).detach().cpu()
        figures["auroc"] = roc_auc_score(*pair)
        figures["average_precision"] = average_precision_score(*pair)
    return figures


def epochs_that_fit(splits: list[Split], options: argparse.Namespace) -> float:
    """The epochs that `options.seconds` buy, from a timed step. fastai takes whole ones."""
    net = Network(options.backbone, options.size, 2).to(DEVICE)
    if options.recipe != "fastai":
        net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), 0, fused=options.recipe != "fastai")
    pictures = 255 * torch.rand(BATCH, 3, *options.size, device=DEVICE)
    forward = step = math.inf
    for _ in range(3):  # the first is slower, since it allocates
        start = time.perf_counter()
        net.embed_all(pictures).sum().item()
        between = time.perf_counter()
        (loss := net.embed(pictures).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        forward = min(forward, (between - start) / BATCH)
        step = min(step, (time.perf_counter() - between) / BATCH)
    train, val, test = (len(files) for files, _ in splits)
    epoch = step * (train - train % BATCH or train)
    left = options.seconds - forward * (val + test)
    if options.recipe == "fastai":  # which validates each epoch, and first trains a frozen one
        return max(1, round(left / (epoch + forward * val) - FROZEN_EPOCH))
    return max(0.0, round((left - forward * (train + val)) / epoch, 2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=["tuned", "fastai", "bce"])
    parser.add_argument("table", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=[64, 64], help="height and width")
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--rate", type=float, help="the peak learning rate")
    parser.add_argument("--flips", nargs="*", choices=FLIPS, default=[])
    parser.add_argument("--backbone", default="resnet18.a1_in1k", help="a model of timm")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    recipe = {"tuned": tuned, "fastai": fastai, "bce": bce}[options.recipe]
    splits = read_table(options.table)
    if options.seconds:
        options.epochs = epochs_that_fit(splits, options)
    start = time.perf_counter()
    figures = recipe(splits, options) | {"size": options.size, "epochs": options.epochs}
    print(json.dumps(figures | {"seconds": time.perf_counter() - start}))
