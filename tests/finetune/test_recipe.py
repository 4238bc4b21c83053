import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calitune.finetune.families import CONVNEXT, MOBILENET, RESNET, TRANSFORMER, family_of
from calitune.finetune.loop import batches, train
from calitune.finetune.params import FinetuneParams
from calitune.finetune.recipe import describe, resolve


def test_given_numbers_are_used_exactly(tiny, recipe_for):
    given = {"base_lr": 1.234e-5, "decay": 0.3, "epochs": 7, "batch_size": 5, "weight_decay": 0}
    assert recipe_for(tiny, **given).model_dump(include=set(given)) == given


@pytest.mark.parametrize(("images", "policy"), [(9999, "frozen_stats"), (10_000, "train")])
def test_auto_batchnorm_goes_by_the_number_of_images_and_says_so(tiny, recipe_for, images, policy):
    recipe = recipe_for(tiny, images)
    assert f"bn_policy={policy}," in describe(FinetuneParams(), recipe, tiny)


def test_the_auto_rate_follows_the_size_of_the_weights(tiny, recipe_for):
    before = recipe_for(tiny).base_lr
    with torch.no_grad():
        for parameter in tiny.parameters():
            parameter /= 10
    assert recipe_for(tiny).base_lr == pytest.approx(before / 10)


@pytest.mark.parametrize(("size", "share"), [(64, 1), (80, 0.8), (128, 0.5), (224, 0.5)])
def test_larger_images_lower_the_auto_rate_to_half(create, recipe_for, size, share):
    small, large = create(size=32), create(size=size)
    for model in (small, large):
        model.update_card(pretrained=True)
    assert recipe_for(large).base_lr == pytest.approx(share * recipe_for(small).base_lr)


@pytest.mark.parametrize(("epochs", "boost"), [(0, 4), (10, 4), (125, 2), (1000, 1)])
def test_batch_statistics_raise_the_auto_rate_of_short_runs(tiny, recipe_for, epochs, boost):
    frozen, updating = (
        recipe_for(tiny, bn_policy=policy, epochs=epochs).base_lr
        for policy in ("frozen_stats", "train")
    )
    assert updating == pytest.approx(boost * frozen)


def test_a_run_too_short_to_recover_gets_a_lower_rate_unless_its_head_is_random(tiny, recipe_for):
    def rate(epochs, **settings):  # of ten steps each
        return recipe_for(tiny, epochs=epochs, **settings).base_lr

    assert rate(1) == pytest.approx(rate(3) / 3, rel=0.05)
    assert rate(3) == rate(9) == rate(1, head_init="random")


def test_random_weights_get_a_recipe_for_scratch(create, tiny, recipe_for):
    scratch = recipe_for(create())
    assert (scratch.bn_policy, scratch.decay, scratch.head_init) == ("train", 1, "random")
    assert scratch.epochs > recipe_for(tiny).epochs


def test_a_transformer_gets_rates_by_layer_and_hears_that_it_has_no_batchnorm(create, recipe_for):
    vit = create("timm:test_vit")
    for policy, is_told in {
        "train": True,
        "groupnorm": True,
        "frozen": False,
        "auto": False,
    }.items():
        recipe = recipe_for(vit, bn_policy=policy)
        assert recipe.lr_scheme == "layer"
        said = describe(FinetuneParams(bn_policy=policy), recipe, vit)
        assert ("changes nothing here" in said) == is_told


@given(images=st.integers(2, 10**6), folds=st.booleans(), little_to_gain=st.booleans())
def test_auto_is_at_least_one_epoch_of_every_layer(_tiny, images, folds, little_to_gain):
    recipe = resolve(FinetuneParams(base_lr=1e-3), _tiny, images, [], folds, little_to_gain)
    assert recipe.epochs >= 1 and recipe.stages_at(0, images, 6) == range(6)


def test_a_convnext_trains_for_half_of_a_resnets_epochs_and_moves_its_stem_more(create, recipe_for):
    resnet, convnext = create(), create("timm:test_convnext")
    for model in (resnet, convnext):
        model.update_card(pretrained=True, features="all")
    recipes = [recipe_for(model, 2000) for model in (resnet, convnext)]
    assert [(recipe.epochs, recipe.decay) for recipe in recipes] == [(4, 0.5), (2, 0.8)]


@pytest.mark.parametrize(
    ("backbone", "family"),
    [
        ("timm:test_resnet", RESNET),
        ("timm:test_efficientnet", MOBILENET),
        ("torchvision:mobilenet_v3_small", MOBILENET),
        ("timm:test_convnext", CONVNEXT),
        ("timm:test_vit", TRANSFORMER),
    ],
)
def test_a_backbone_of_any_library_finds_its_family(create, backbone, family):
    assert family_of(create(backbone)) is family


@given(images=st.integers(2, 300), size=st.integers(2, 80))
def test_an_epoch_has_every_image_once_and_no_batch_of_one(_tiny, recipe_for, images, size):
    count = recipe_for(_tiny, images, batch_size=size).steps_per_epoch(images)
    rows = [rows for rows, _ in batches(images, count, seed=0, epoch=0)]
    assert sorted(row for batch in rows for row in batch) == list(range(images))
    assert all(2 <= len(batch) <= max(size, 3) for batch in rows)


@pytest.mark.parametrize(
    ("native", "batch_size", "products"),
    [(True, 320, torch.bfloat16), (True, 16, torch.float32), (False, 320, torch.float32)],
)
def test_auto_precision_trains_in_bfloat16_only_large_batches_on_hardware_that_has_it(
    tiny, pool, recipe_for, monkeypatch, native, batch_size, products
):
    """The CPU is made to report either answer, so every machine tests both."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": native}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    seen = set()

    def record(layer, inputs, output):
        if output.requires_grad:
            seen.add(output.dtype)

    tiny.backbone.net.layer1.register_forward_hook(record)
    train(tiny, recipe_for(tiny, epochs=1, batch_size=batch_size), pool, seed=0)
    assert seen == {products}
