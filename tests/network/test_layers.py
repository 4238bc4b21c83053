"""Heads, norm layers, and the faster stand-ins for PyTorch's own layers."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from calitune.core.errors import CalituneError
from calitune.finetune.loop import starting_model
from calitune.network.cpu_kernels import (
    LargeDepthwiseConv2d,
    LinearByConvolution,
    SmallMapConv2d,
    use_faster_kernels,
)
from calitune.network.heads import new_head, start_from
from calitune.network.inference import batch_size, fuse_batchnorm, logits_of
from calitune.network.norms import GroupNormAct, batch_norms, swap_in_groupnorm


@given(classes=st.integers(2, 12), width=st.integers(24, 70))
def test_a_hidden_layer_head_starts_with_the_probes_logits(classes, width):
    torch.manual_seed(0)
    probe, head, features = (
        nn.Linear(8, classes),
        new_head(8, classes, width, 0.5),
        torch.randn(9, 8),
    )
    start_from(head, probe)
    torch.testing.assert_close(head.eval()(features), probe(features))


def test_a_head_too_narrow_for_the_probe_names_the_width_it_needs():
    with pytest.raises(CalituneError, match="head_width must be at least 20"):
        start_from(new_head(8, 10, width=16), nn.Linear(8, 10))


@given(side=st.integers(1, 9), stride=st.integers(1, 3), bias=st.booleans(), last=st.booleans())
def test_the_small_map_convolution_matches_pytorchs_with_its_gradients(side, stride, bias, last):
    torch.manual_seed(0)
    layout = torch.channels_last if last else torch.contiguous_format
    stock = nn.Conv2d(128, 5, 3, stride, 1, bias=bias).double().to(memory_format=layout)
    use_faster_kernels(ours := copy.deepcopy(stock))
    assert isinstance(ours, SmallMapConv2d)
    x = torch.randn(2, 128, side, side).double().contiguous(memory_format=layout).requires_grad_()
    torch.testing.assert_close(with_its_gradients(ours, x), with_its_gradients(stock, x))


def with_its_gradients(layer, x, bfloat16=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        y = layer(x).relu_()
    return [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]


@given(
    shape=st.tuples(st.integers(1, 3), st.just(20), st.integers(1, 9), st.integers(1, 9)),
    kernel=st.sampled_from([5, 7]),
    bias=st.booleans(),
    bfloat16=st.booleans(),
)
def test_the_depthwise_convolution_matches_pytorchs(shape, kernel, bias, bfloat16):
    torch.manual_seed(0)
    stock = nn.Conv2d(20, 20, kernel, padding=kernel // 2, groups=20, bias=bias)
    use_faster_kernels(ours := copy.deepcopy(stock))
    assert isinstance(ours, LargeDepthwiseConv2d)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    results = [with_its_gradients(conv, x, bfloat16) for conv in (ours, stock)]
    for found, expected in zip(*results, strict=True):
        tolerance = (0.02 if bfloat16 else 1e-5) * expected.abs().max().item()
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("rows", [(3,), (130,), (2, 65), (3, 7, 7)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_by_convolution_matches_pytorchs(rows, bias):
    torch.manual_seed(0)
    stock, ours = nn.Linear(200, 9, bias), LinearByConvolution(200, 9, bias)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(*rows, 200, requires_grad=True)
    found, expected = with_its_gradients(ours, x), with_its_gradients(stock, x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [64, 224])
def test_fused_logits_are_the_eager_models(create, digits, size):
    eager = create("timm:resnet18.a1_in1k", "pretrained", size).rebuilt(features="all")
    nn.init.normal_(eager.head.weight)  # logits as large as a confident model's
    fast = fuse_batchnorm(copy.deepcopy(eager).place())
    pictures = digits[1].images[
        : batch_size(fast.size, fast.device) + 1
    ]  # a whole batch and a rest
    images = pictures.repeat(size // 32, axis=1).repeat(size // 32, axis=2)
    assert not batch_norms(fast)
    np.testing.assert_allclose(logits_of(fast, images), logits_of(eager, images), 0, 1e-3)


def test_groupnorm_keeps_an_activation_inside_a_norm_layer(create):
    model = create("timm:test_efficientnet")
    swap_in_groupnorm(model)
    norm, x = model.backbone.net.bn1, torch.randn(2, model.backbone.net.bn1.num_channels, 4, 4)
    assert isinstance(norm, GroupNormAct)
    assert not batch_norms(model)
    torch.testing.assert_close(norm(x), nn.functional.silu(nn.functional.group_norm(x, 4)))


def test_fitted_groupnorm_keeps_the_function_that_the_plain_swap_loses(
    probe, digits, pool, recipe_for
):
    probe, val = probe.model, digits[1]
    swap_in_groupnorm(swapped := copy.deepcopy(probe))
    fitted = starting_model(probe, recipe_for(probe, bn_policy="groupnorm"), pool)

    def accuracy(model):
        return (logits_of(model, val.images).argmax(1) == val.targets).mean()

    assert accuracy(fitted) > accuracy(probe) - 0.05
    fitted.head = probe.head  # even without the refitted head
    assert accuracy(fitted) > accuracy(swapped) + 0.2


def test_under_policy_train_the_head_fits_the_features_of_batch_statistics(
    probe, digits, pool, recipe_for
):
    probe, val = probe.model, digits[1]
    model = starting_model(probe, recipe_for(probe, bn_policy="train"), pool)
    features = model.train().stage_features(torch.from_numpy(val.images))[-1]
    new, old = (
        (h(features).argmax(1).numpy() == val.targets).mean() for h in (model.head, probe.head)
    )
    assert new > old + 0.2


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_fusing_removes_batchnorm_and_keeps_the_logits(create, digits, name):
    model = create(f"timm:{name}")
    for norm in batch_norms(model).values():
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(values, 0.2, 1.0)
    fast, images = fuse_batchnorm(model), digits[1].images
    assert batch_norms(model) and not batch_norms(fast)
    np.testing.assert_allclose(logits_of(fast, images), logits_of(model, images), 1e-4, 1e-4)


def test_fusing_is_declined_where_a_convolution_has_a_second_reader(tiny):
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
            nn.init.constant_(self.norm.weight, 3)

        def forward(self, x):
            y = self.conv(x)
            return (y + self.norm(y)).mean((2, 3))

    tiny.backbone.net = Skip()
    tiny.update_card(taps=[], widths=[4])
    assert fuse_batchnorm(tiny) is tiny


def test_logits_do_not_depend_on_the_batch_or_on_the_mode_before(tiny, digits):
    tiny.replace_head(32, 0.5)
    images = digits[1].images[:20]
    together = logits_of(tiny.train(), images)
    alone = np.vstack([logits_of(tiny.train(), image[None]) for image in images])
    np.testing.assert_array_equal(logits_of(tiny.train(), images), together)
    np.testing.assert_allclose(alone, together, atol=1e-5)
