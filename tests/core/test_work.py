"""From an amount of work to a size and a length of training."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calitune.core.shape import LONGEST, SHORTEST, STEP, Shape
from calitune.core.work import GENEROUS, THRIFTY, USUAL_WORK, Workload, size_and_epochs

shapes = st.builds(Shape, st.integers(1, 5000), st.integers(1, 5000))
loads = st.builds(
    Workload, st.integers(2, 10**6), st.integers(0, 10**4), st.sampled_from([0, 3]), shapes
)
amounts = st.floats(0, 1e12)


@given(own=shapes, side=st.integers(32, 1024))
def test_a_chosen_shape_keeps_within_its_area_and_keeps_the_proportions_if_it_can(own, side):
    size = own.within(side)
    assert size.side <= side + 0.5
    assert all(SHORTEST <= each <= LONGEST and each % STEP == 0 for each in size)
    assert (size.height - size.width) * (own.height - own.width) >= 0
    if min(size) > SHORTEST and max(size) < LONGEST:
        assert abs(max(size) - min(size) * max(own) / min(own)) <= STEP / 2 + 1e-9


@given(load=loads, work=amounts, limits=st.sampled_from([THRIFTY, GENEROUS]))
def test_a_fine_tune_fits_its_work_and_more_work_or_fewer_images_never_shrink_it(
    load, work, limits
):
    size, epochs = size_and_epochs(load, work, limits)
    assert size.side <= limits.side + 0.5 and min(size) >= SHORTEST
    assert epochs == 0 or load.passes(epochs) * size.area <= work
    assert size_and_epochs(load, 2 * work, limits)[0].area >= size.area * (
        size.side <= load.own.side
    )
    assert (
        size_and_epochs(replace(load, images=20 * load.images), work, limits)[0].area <= size.area
    )


@pytest.mark.parametrize(
    ("images", "folds", "own", "size"),
    [
        (192, 3, (1260, 500), (320, 128)),
        (2500, 0, (32, 32), (96, 96)),
        (2500, 0, (28, 28), (80, 80)),
        (300, 3, (100, 150), (100, 150)),
        (2500, 0, (1000, 1000), (208, 208)),
        (100_000, 0, (1000, 1000), (64, 64)),
    ],
)
def test_few_large_images_get_more_pixels_and_tiny_ones_are_enlarged(images, folds, own, size):
    assert size_and_epochs(Workload(images, 0, folds, Shape(*own)), USUAL_WORK, THRIFTY)[0] == size


@pytest.mark.parametrize(("passes", "epochs"), [(0, 0), (1599, 0), (1600, 1), (3600, 3), (1e6, 6)])
def test_epochs_fill_what_the_probe_leaves_and_a_given_size_stays(passes, epochs):
    """An epoch takes 900 passes to train and 100 to validate, and the rest of the run 600."""
    load, size = Workload(100, 0, 3, Shape(500, 500)), Shape(10, 20)
    assert size_and_epochs(load, passes * 200, THRIFTY, size, epochs=6) == (size, epochs)
