"""Families of backbones that need something of their own."""

import io
import json
import os
import re
import subprocess
import sys

import huggingface_hub
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file

from calitune.core import progress
from calitune.core.card import Card
from calitune.core.errors import CalituneError
from calitune.core.shape import Shape
from calitune.migrations import bundles as migrations
from calitune.network.backbones import create_backbone
from calitune.network.classifier import Classifier
from calitune.network.params import ModelParams

PICTURES = torch.randint(256, (3, 32, 32, 3), generator=torch.manual_seed(0), dtype=torch.uint8)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4}
TOWER |= {"num_attention_heads": 2}
VIT = TOWER | {"image_size": 32, "patch_size": 8}

STRIDED_STEM = """
import copy, torch
from calitune.network.cpu_kernels import subsample_before_convolving
stock = torch.nn.Conv2d(3, 48, 1, stride=2)
subsample_before_convolving(ours := copy.deepcopy(stock).to(memory_format=torch.channels_last))
x = torch.randn(32, 3, 64, 64)
stock(x).square().mean().backward()
ours(x.contiguous(memory_format=torch.channels_last)).square().mean().backward()
torch.testing.assert_close(ours.weight.grad, stock.weight.grad)
"""


def reloaded(model, tmp_path):
    model.save(tmp_path / "model")
    return Classifier.load(tmp_path / "model")


@pytest.mark.slow
def test_a_strided_pointwise_convolution_trains_with_avx2_kernels():
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}  # where the stock one crashes
    subprocess.run([sys.executable, "-c", STRIDED_STEM], env=variables, check=True, timeout=120)


@pytest.mark.slow
def test_repvggs_stem_is_guarded_and_gives_timms_features(create, tmp_path):
    created = create("timm:repvgg_a0")
    stock = timm.create_model("repvgg_a0", num_classes=0).eval()
    stock.load_state_dict(created.backbone.net.state_dict())
    for model in (created, reloaded(created, tmp_path)):
        assert model.backbone.net.stem.conv_1x1.conv.stride == (1, 1)
        torch.testing.assert_close(
            model.stage_features(PICTURES)[-1], stock(model.normalised(PICTURES))
        )


def test_a_masked_autoencoder_is_a_plain_vit_that_sees_every_patch(create, hf_folder, tmp_path):
    model = create("hf:any/name", hf_folder(transformers.ViTMAEConfig(**VIT)))
    plain = transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=False)
    plain.load_state_dict(model.backbone.net.state_dict())
    tokens = plain(model.normalised(PICTURES)).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)
    torch.testing.assert_close(model.stage_features(PICTURES)[-1], expected)
    assert torch.equal(reloaded(model, tmp_path).embed(PICTURES), model.embed(PICTURES))


def test_a_backbone_whose_features_vary_is_refused(create, monkeypatch):
    def always_drops(self, images):
        return torch.nn.functional.dropout(images.flatten(1))

    monkeypatch.setattr(timm.models.ResNet, "forward", always_drops)
    with pytest.raises(CalituneError, match="other features each time"):
        create("timm:test_resnet")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("EfficientNet", {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.47, 0.46, 0.45]}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("MobileViT", {}),  # blue first, and no mean
        ("ViT", {"do_normalize": False}),
        ("Bit", {}),
    ],
)
def test_normalisation_matches_the_transformers_image_processor(
    create, hf_folder, tmp_path, kind, settings
):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    model = create("hf:any/name", hf_folder(transformers.ViTConfig(**VIT), processor))
    expected = processor(
        list(PICTURES.numpy()), do_resize=False, do_center_crop=False, return_tensors="pt"
    )["pixel_values"]
    ours = reloaded(model, tmp_path).normalised(PICTURES)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_a_model_of_images_and_text_gives_its_vision_tower(create, hf_folder, tmp_path, kind):
    text = TOWER | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=VIT)
    folder = hf_folder(config, getattr(transformers, f"{kind}ImageProcessor")())
    model = reloaded(create("hf:any/name", folder), tmp_path)
    tower = transformers.AutoModel.from_pretrained(folder).vision_model
    expected = tower(model.normalised(PICTURES)).pooler_output
    torch.testing.assert_close(model.stage_features(PICTURES)[-1][:, :16], expected)
    assert len(model.widths) == 5
    assert create("hf:any/name", folder, size=48)(torch.zeros(2, 48, 48, 3)).shape == (2, 10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["densenet121", "mnasnet0_5"])
def test_torchvision_weights_load_as_they_are_published(tmp_path, name):
    original = torchvision.models.get_model(name)
    old_names = {
        re.sub(r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2", key): value
        for key, value in original.state_dict().items()
        if not key.endswith("num_batches_tracked")
    }
    torch.save(old_names, tmp_path / "old.pth")
    params = ModelParams(backbone=f"torchvision:{name}", weights=str(tmp_path / "old.pth"))
    loaded = create_backbone(params, Shape.of(32)).net.state_dict()
    assert all(torch.equal(original.get_parameter(k), loaded[k]) for k in loaded if "weight" in k)


@pytest.mark.slow
def test_a_saved_mnasnet_loads(create, tmp_path):
    model = create("torchvision:mnasnet0_5")
    assert torch.equal(reloaded(model, tmp_path).embed(PICTURES), model.embed(PICTURES))


def test_a_torchvision_vit_takes_old_names_and_another_size(create, tmp_path, monkeypatch):
    def small(image_size=224, **_):
        return torchvision.models.VisionTransformer(image_size, 32, 12, 2, 16, 16)

    monkeypatch.setattr(torchvision.models, "get_model", lambda _, **options: small(**options))
    state = small().state_dict()
    old_names = {
        key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): value
        for key, value in state.items()
    }
    save_file(old_names, tmp_path / "old.safetensors")
    model = create("torchvision:vit_b_32", str(tmp_path / "old.safetensors"), size=64)
    key = "encoder.layers.encoder_layer_5.mlp.3.weight"
    assert torch.equal(model.backbone.net.get_parameter(key), state[key])
    assert len(model.layers()) == 14 and len(model.widths) == 5
    assert "backbone.net.encoder.pos_embedding" in model.layers()[0].parameters


@pytest.mark.slow
def test_weights_for_one_size_alone_give_that_size(create, tmp_path):
    save_file(timm.create_model("levit_128s").state_dict(), tmp_path / "levit.safetensors")
    with pytest.raises(CalituneError, match=r"images of 64 px\. Set data\.image_size to 224"):
        create("timm:levit_128s", str(tmp_path / "levit.safetensors"), size=64)


def test_an_architecture_for_one_size_alone_gives_that_size(create, hf_folder):
    config = transformers.LevitConfig(
        image_size=128, hidden_sizes=[16] * 3, num_attention_heads=[1] * 3, depths=[1] * 3
    )
    with pytest.raises(CalituneError, match=r"images of 64 px\. Set data\.image_size to 128"):
        create("hf:any/name", hf_folder(config), size=64)
    with pytest.raises(CalituneError, match=r"images of 32 × 128 px\. Set data\.image_size to 128"):
        create("hf:any/name", hf_folder(config), size=[32, 128])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An offline cache of the hub, in which `publish` makes a commit the repository's latest."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(repository, commit):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text(commit)
        (root / "snapshots" / commit).mkdir(parents=True)
        return root / "snapshots" / commit

    return publish


def save_timm(folder):
    net = timm.create_model("test_vit")
    config = {"architecture": "test_vit", "pretrained_cfg": dict(net.pretrained_cfg)}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), folder / "model.safetensors")
    return net.cls_token


def save_transformers(folder):
    net = transformers.ViTModel(transformers.ViTConfig(**VIT))
    net.save_pretrained(folder)
    transformers.ViTImageProcessor().save_pretrained(folder)
    return net.embeddings.cls_token


@pytest.mark.parametrize(
    ("name", "repository", "save"),
    [
        ("timm:test_vit", "timm/test_vit.r160_in1k", save_timm),
        ("timm:hf-hub:some/model", "some/model", save_timm),
        ("hf:some/model", "some/model", save_transformers),
    ],
)
def test_a_hub_models_revision_is_recorded_and_can_be_pinned(hub, name, repository, save):
    old, new = "a" * 40, "b" * 40
    tokens = {commit: save(hub(repository, commit)) for commit in (old, new)}
    for revision, commit in ((None, new), (old, old)):
        backbone = create_backbone(ModelParams(backbone=name, revision=revision), Shape.of(32))
        [token] = [p for key, p in backbone.named_parameters() if key.endswith("cls_token")]
        assert backbone.spec.revision == commit and torch.equal(token, tokens[commit])
    with pytest.raises(CalituneError, match=r"at model\.revision v9 could not be fetched"):
        create_backbone(ModelParams(backbone=name, revision="v9"), Shape.of(32))


def test_a_saved_hub_model_of_timms_needs_the_hub_no_more(create, hub, tmp_path):
    save_timm(folder := hub("some/model", "a" * 40))
    model = create("timm:hf-hub:some/model", "pretrained")
    (folder / "config.json").unlink()
    assert torch.equal(reloaded(model, tmp_path)(PICTURES), model(PICTURES))


@pytest.mark.slow
def test_downloaded_weights_that_need_their_own_size_are_no_failed_download(create, hub):
    folder = hub("timm/levit_128s.fb_dist_in1k", "a" * 40)
    save_file(timm.create_model("levit_128s").state_dict(), folder / "model.safetensors")
    with pytest.raises(CalituneError, match=r"Set data\.image_size to 224"):
        create("timm:levit_128s", "pretrained", size=64)


def test_a_revision_that_pins_nothing_is_mentioned():
    with progress.shown(said := io.StringIO()):
        create_backbone(
            ModelParams(backbone="timm:test_resnet", weights="random", revision="1"), Shape.of(32)
        )
    assert "model.revision is not used" in said.getvalue()


SWIN = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2, "image_size": 64}


@pytest.mark.parametrize("size", [64, [64, 128]], ids=str)
@pytest.mark.parametrize(
    ("config", "others"),
    [
        (transformers.Dinov2WithRegistersConfig(num_register_tokens=4, **VIT), 5),
        (transformers.DeiTConfig(**VIT), 2),
        (transformers.SwinConfig(**SWIN), 0),
    ],
    ids=["registers", "distilled", "swin"],
)
def test_only_patches_are_averaged_and_stored_models_pool_as_they_did(
    create, hf_folder, config, others, size
):
    model = create("hf:any/name", hf_folder(config), size)
    tokens = model.backbone.net(model.normalised(PICTURES), **model.backbone.options)[0]
    mean = tokens[:, others:].mean(1)
    expected = torch.cat([tokens[:, 0], mean], dim=1) if others else mean
    torch.testing.assert_close(model.stage_features(PICTURES)[-1], expected)

    values = model.card.model_dump(mode="json") | {"format": 2}
    stored = Card(**migrations.card(values))
    model.backbone.spec = stored.backbone
    as_before = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)
    torch.testing.assert_close(model.backbone(model.normalised(PICTURES)), as_before)


@pytest.mark.parametrize(
    "source",
    [
        "timm:test_resnet",
        "timm:test_convnext",
        "timm:test_vit",
        "torchvision:shufflenet_v2_x0_5",
        transformers.ViTConfig(**VIT),
        transformers.ViTMAEConfig(**VIT),
        transformers.SwinConfig(**SWIN),
    ],
    ids=lambda source: getattr(source, "model_type", source),
)
def test_a_backbone_takes_a_rectangle_with_the_features_of_a_square(
    create, hf_folder, tmp_path, source
):
    given = (source, "random") if isinstance(source, str) else ("hf:any/name", hf_folder(source))
    square, wide = (create(*given, size).rebuilt(pooling="mean_max") for size in (96, [64, 160]))
    assert wide.size == (64, 160) and wide.widths == square.widths
    assert torch.equal(reloaded(wide, tmp_path).embed(PICTURES), wide.embed(PICTURES))


def test_a_backbone_that_needs_a_square_says_that_it_squashes(create, monkeypatch):
    def small(_, image_size=224, weights=None):
        return torchvision.models.VisionTransformer(image_size, 32, 4, 2, 16, 16)

    monkeypatch.setattr(torchvision.models, "get_model", small)
    with progress.shown(said := io.StringIO()):
        model = create("torchvision:vit_b_32", size=[32, 128])
    assert model.size == (64, 64) and "cannot take 32 × 128 px" in said.getvalue()
    assert model(torch.zeros(2, 32, 128, 3)).shape == (2, 10)
