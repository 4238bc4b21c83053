"""Flips, shifts and torchvision's transforms."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from calitune.core.errors import CalituneError
from calitune.core.pool import Pool
from calitune.core.shape import Shape
from calitune.core.split import Split, numbered_rows
from calitune.finetune.augment import DRAWS, FLIPS, augment
from calitune.finetune.flips import safe_flips, survives, swaps_classes
from calitune.finetune.transforms import Transforms
from calitune.network.inference import noise
from calitune.probe.probe import train_probe
from tests.probe.test_probe import halves, task_of

WIDE = Shape(24, 40)


def test_digits_are_not_flipped(probe, pool):
    assert safe_flips(probe, pool) == []


@pytest.mark.parametrize(("axis", "safe"), [(None, list(FLIPS)), (1, ["mirror"])])
def test_flips_that_keep_the_label_are_kept(tiny, axis, safe):
    """The classes differ in brightness: all over, or in which of top and bottom is brighter."""
    random = np.random.default_rng(0)
    labels = np.arange(200) % 2
    pattern = np.ones(32) if axis is None else np.repeat([1, -1], 16)
    signal = 60 * (2 * labels - 1)[:, None, None, None] * pattern[:, None, None]
    pool = halves(np.uint8(random.integers(100, 156, (200, 32, 32, 3)) + signal), labels)
    for each in (pool, pool.cross_validated()):
        assert safe_flips(train_probe(tiny, each, "last"), each) == safe


def test_one_ruined_class_among_many_rules_a_flip_out():
    """Either way, the flip spoils ten images of a thousand."""
    labels, one_hot = np.arange(1000) % 100, task_of(100).one_hot
    truth = one_hot(labels)
    assert not survives(truth, one_hot(np.where(labels == 7, 8, labels)), truth)
    assert survives(truth, one_hot(labels + (np.arange(1000) < 10)), truth)


def test_a_small_loss_over_all_classes_rules_a_flip_out_only_if_it_is_clear():
    labels, one_hot, rows = np.arange(300) % 30, task_of(31).one_hot, np.arange(300)
    truth = one_hot(labels)
    assert not survives(truth, one_hot(labels + (rows < 10)), truth)
    assert survives(one_hot(labels + (rows >= 285)), one_hot(labels + (rows < 25)), truth)


def test_augmentation_flips_and_shifts_each_picture_by_its_own_draws():
    picture = torch.arange(16, dtype=torch.uint8).view(1, 4, 4, 1)
    draws = torch.full((3, DRAWS), 0.5)
    draws[1, :3] = 0  # every flip that is allowed
    draws[2, -2:] = torch.tensor([0.99, 0.0])  # the largest shift, down and to the left
    same, mirrored, shifted = augment(picture.repeat(3, 1, 1, 1), draws, ["mirror"], 0.25)[..., 0]
    plain = picture[0, :, :, 0].numpy()
    np.testing.assert_array_equal(same, plain)
    np.testing.assert_array_equal(mirrored, plain[:, ::-1])
    np.testing.assert_array_equal(shifted, np.pad(plain, 1, "edge")[2:, :4])


def test_a_rectangle_is_shifted_by_a_part_of_each_side_and_never_transposed():
    picture = torch.arange(32, dtype=torch.uint8).view(1, 4, 8, 1)
    draws = torch.tensor([[0.9, 0.9, 0.0, 0.99, 0.99]])
    shifted = augment(picture, draws, list(FLIPS), 0.25)[0, ..., 0]
    np.testing.assert_array_equal(
        shifted, np.pad(picture[0, ..., 0], [(0, 1), (0, 2)], "edge")[1:, 2:]
    )


def drawn(kind, random):
    """Kinds 0 to 6 are symmetric about the vertical; 7 and 8 are arrows to the right and left."""
    picture = Image.new("RGB", (32, 32))
    pen, (x, y), r = ImageDraw.Draw(picture), 16 + random.integers(-2, 3, 2), random.integers(9, 13)
    if kind < 7:
        colour = tuple(90 + 160 * (kind >> bit & 1) for bit in range(3))
        pen.ellipse([x - r, y - r, x + r, y + r], colour)
    else:
        pen.polygon([(x - r, y - r), (x + r, y), (x - r, y + r)], "white")
    return np.asarray(ImageOps.mirror(picture) if kind == 8 else picture)


@pytest.mark.slow
@pytest.mark.parametrize(("arrows", "is_mirrored"), [([7], True), ([7, 8], False)])
def test_two_rare_classes_that_mirror_each_other_rule_the_mirror_out(probe, arrows, is_mirrored):
    """Without left arrows, the rare class points either way."""
    random = np.random.default_rng(0)
    labels = random.permutation(np.r_[np.repeat(range(7), 40), np.repeat(arrows, 7)])
    kinds = labels + (labels == 7) * is_mirrored * random.integers(2, size=len(labels))
    rows = numbered_rows(len(labels)).assign(fold=labels.argsort().argsort() % 3)
    split = Split(np.stack([drawn(kind, random) for kind in kinds]), labels, rows)
    pool = Pool.of(split.take(np.arange(200)), split.take(np.arange(200, len(labels))), True)
    blank = probe.model.rebuilt(classes=task_of(7 + len(arrows)).classes)
    assert ("mirror" in safe_flips(train_probe(blank, pool, "all"), pool)) == is_mirrored


@pytest.mark.parametrize(("handedness", "swaps"), [(0, False), (0.5, True)])
def test_classes_whose_features_a_flip_moves_towards_each_other_are_noticed(handedness, swaps):
    labels = np.repeat(range(9), [20] * 7 + [7] * 2)
    random = np.random.default_rng(0)
    sign = (labels == 7).astype(int) - (labels == 8)
    changes = random.normal(size=(len(labels), 200)) + handedness * sign[:, None]
    assert swaps_classes(changes, task_of(9).one_hot(labels)) == swaps


def test_transforms_run_in_order_with_their_arguments():
    listed = [
        {"RandomPosterize": {"bits": 2, "p": 1}},
        {"RandomApply": {"transforms": [{"randominvert": {"p": 1}}], "p": 1}},
    ]
    pictures = noise(2, WIDE)
    expected = [ImageOps.invert(ImageOps.posterize(Image.fromarray(each), 2)) for each in pictures]
    np.testing.assert_array_equal(Transforms(listed, WIDE)(pictures, [0, 1]), np.stack(expected))
    np.testing.assert_array_equal(pictures, noise(2, WIDE))


def test_a_pictures_own_seed_alone_decides_its_transforms():
    crop = {"RandomResizedCrop": {"size": 16, "interpolation": "nearest"}}
    listed = ["TrivialAugmentWide", crop, {"AutoAugment": {"policy": "cifar10"}}, "Grayscale"]
    pictures, before = noise(1, WIDE).repeat(3, axis=0), torch.get_rng_state()
    transforms = Transforms(listed, WIDE)
    together = transforms(pictures, [5, 6, 7])
    assert together.shape == pictures.shape and len({each.tobytes() for each in together}) == 3
    np.testing.assert_array_equal(transforms(pictures[:1], [7]), together[2:])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("ColourJitter", "has no ColourJitter. Close matches: ColorJitter"),
        ({"ColorJitter": {"brightnes": 0.2}}, "ColorJitter: .*brightnes"),
        ({"ColorJitter": 0.2}, "one name with its arguments"),
        ({"ColorJitter": None, "brightness": 0.2}, "one name with its arguments"),
        ({}, "one name with its arguments"),
        ("RandomRotation", "RandomRotation: .*degrees"),
        ({"RandomCrop": {"size": 32}}, "does not work on one picture"),
        ({"Normalize": {"mean": [0], "std": [1]}}, "does not work on one picture"),
        ("MixUp", "does not work on one picture"),
        ("ToPILImage", "finetune.augment"),
        ({"RandomApply": {"transforms": ["MixUp"], "p": 1e-6}}, "does not work on one picture"),
    ],
    ids=str,
)
def test_a_transform_that_cannot_work_is_refused_by_name(item, message):
    with pytest.raises(CalituneError, match=message):
        Transforms([item], WIDE)
