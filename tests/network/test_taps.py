"""Pooling a backbone stage's output over space, in whatever layout it comes."""

import numpy as np
import pytest
import torch

from calitune.core.shape import Shape
from calitune.network.inference import features_of, noise
from calitune.network.taps import listening, maximum_of, mean_of


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("size", "grid"), [((96, 96), (24, 24)), ((100, 40), (13, 5))])
def test_a_map_with_as_many_channels_as_rows_is_pooled_over_space(_tiny, size, grid, channels_last):
    spec = _tiny.card.backbone.replace(size=size, channels_last=channels_last)
    values = torch.from_numpy(np.random.default_rng(0).random((2, grid[0], *grid), np.float32))
    output = values.permute(0, 2, 3, 1) if channels_last else values
    torch.testing.assert_close(mean_of(output, spec, class_token=False), values.mean((2, 3)))
    torch.testing.assert_close(maximum_of(output, spec), [values.amax((2, 3))])


@pytest.mark.parametrize("others", [0, 1, 5])
@pytest.mark.parametrize(("size", "patches"), [((64, 160), 40), ((322, 126), 207)])
def test_a_rectangles_patches_are_told_from_class_and_register_tokens(_tiny, size, patches, others):
    tokens = torch.cat([torch.full((2, others, 8), 9.0), torch.ones(2, patches, 8)], dim=1)
    spec = _tiny.card.backbone.replace(size=size)
    assert (mean_of(tokens, spec, class_token=False) == 1).all()
    assert (maximum_of(tokens, spec)[0] == 1).all()


def test_mean_max_adds_the_maxima_to_the_features_of_mean(create):
    plain = create(size=(64, 96))
    both, pictures = plain.rebuilt(pooling="mean_max"), noise(2, Shape(64, 96))
    with torch.no_grad(), listening(both.backbone.net, [f"layer{n}" for n in range(1, 5)]) as maps:
        stem = plain.stage_features(torch.from_numpy(pictures))[0]
    pooled = [pool(each, (2, 3)) for each in maps.values() for pool in (torch.mean, torch.amax)]
    np.testing.assert_allclose(
        features_of(both, pictures), torch.cat([stem, *pooled], 1), atol=1e-5
    )
