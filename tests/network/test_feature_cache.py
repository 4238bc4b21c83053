"""Features are kept between runs, and never change what a run gives."""

import numpy as np
import pytest
import torch

from calitune.core.progress import Stopwatch
from calitune.core.shape import Shape
from calitune.network import feature_cache
from calitune.network.feature_cache import frozen_features
from calitune.network.inference import features_of, in_parts, noise

IMAGES = noise(150, Shape.of(32))


@pytest.fixture
def extracted(tmp_path, monkeypatch):
    """Run with the cache and without. Both must give the same bits."""

    def extracted(model, images=IMAGES):
        seen = set()

        def watched(model, function, pictures, *rest):
            seen.update(image.tobytes() for image in pictures)
            return in_parts(model, function, pictures, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(feature_cache, "in_parts", watched)
            features = frozen_features(model, images, tmp_path / "cache")
        assert np.array_equal(features, frozen_features(model, images, None))
        return len(seen & {image.tobytes() for image in images})

    return extracted


def test_cached_features_equal_the_models_own(tiny):
    expected = features_of(tiny, IMAGES)
    np.testing.assert_allclose(frozen_features(tiny, IMAGES, None), expected, atol=1e-4)


def test_only_new_images_are_extracted(extracted, tiny):
    assert extracted(tiny, IMAGES[7:]) == 143
    assert extracted(tiny, IMAGES[::-1]) == 7
    assert extracted(tiny.rebuilt(features="all")) == 0  # a head is no part of the features


def test_kept_features_count_at_what_they_cost_so_that_a_warm_run_looks_no_cheaper(tiny, tmp_path):
    cold, some, every = Stopwatch(), Stopwatch(), Stopwatch()
    for images, stopwatch in ((IMAGES, cold), (IMAGES[:50], some), (IMAGES, every)):
        frozen_features(tiny, images, tmp_path, stopwatch=stopwatch)
    assert cold.seconds == 0 < some.seconds == pytest.approx(every.seconds / 3)


def test_other_weights_statistics_or_scaling_extract_again(extracted, tiny):
    assert extracted(tiny) == 150
    for name in ("conv1.0.weight", "bn1.running_mean"):
        tiny.backbone.net.state_dict()[name][0] += 0.01
        assert extracted(tiny) == 150
    assert extracted(tiny.rebuilt(backbone=tiny.card.backbone.replace(mean=[0.3]))) == 150


def test_a_damaged_feature_cache_costs_only_time(extracted, tiny, tmp_path):
    extracted(tiny)
    cut, zeroed, *_ = sorted((tmp_path / "cache").iterdir(), key=lambda file: -file.stat().st_size)
    cut.write_bytes(cut.read_bytes()[:-4])
    zeroed.write_bytes(zeroed.read_bytes()[:40] + bytes(zeroed.stat().st_size - 40))
    assert (extracted(tiny), extracted(tiny)) == (2, 0)


def test_features_that_depend_on_their_place_in_a_batch_are_not_kept(extracted, tiny):
    def by_place(_module, _inputs, output):
        return output + 1e-6 * torch.arange(len(output))[:, None]

    tiny.backbone.register_forward_hook(by_place)
    assert (extracted(tiny), extracted(tiny)) == (150, 150)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["timm:resnet18", "timm:convnext_atto"])
def test_the_usual_families_cached_features_equal_fresh_ones(extracted, create, backbone):
    model, images = create(backbone, size=64).place(), noise(70, Shape.of(64))
    assert (extracted(model, images[5:]), extracted(model, images)) == (65, 5)
