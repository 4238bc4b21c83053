import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file

from calitune.core import progress
from calitune.core.card import BackboneSpec
from calitune.core.errors import CalituneError
from calitune.network.backbones import rebuild_backbone
from calitune.network.backbones.base import fetching
from calitune.network.classifier import Classifier

PICTURES = torch.randint(256, (3, 32, 32, 3), generator=torch.manual_seed(0), dtype=torch.uint8)
SMALL_VIT = {"hidden_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2, "image_size": 56}


def check_structure(model, tmp_path):
    names = sorted(name for name, _ in model.named_parameters())
    for parts in (model.stages(), model.layers()):
        assert sorted(name for part in parts for name in part.parameters) == names
    assert [s.name for s in model.stages()] == ["stem", *(f"stage{i}" for i in "1234"), "head"]
    for name in names:
        if any(word in name for word in ("token", "pos_embed", "position_embed")):
            assert name in model.layers()[0].parameters
    model = model.rebuilt(features="all")
    assert len(model.widths) == 5 and model.embed(PICTURES).shape == (3, model.head.in_features)
    model.save(tmp_path / "model")
    assert torch.equal(Classifier.load(tmp_path / "model")(PICTURES), model(PICTURES))


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("timm:resnet10t", 4),
        ("timm:test_efficientnet", 5),
        ("timm:test_convnext", None),
        ("timm:vit_pwee_patch16_reg1_gap_256", 16),
        ("torchvision:resnet18", 8),
        ("torchvision:efficientnet_b0", 16),
        ("torchvision:mobilenet_v3_small", 11),
    ],
)
def test_every_parameter_has_one_stage_and_one_layer(create, tmp_path, name, blocks):
    model = create(name)
    check_structure(model, tmp_path)
    assert blocks in (None, len(model.layers()) - 2)


@pytest.mark.parametrize(
    "config",
    [
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4),
        transformers.ViTConfig(patch_size=14, intermediate_size=16, **SMALL_VIT),
        transformers.Dinov2WithRegistersConfig(patch_size=14, **SMALL_VIT),
    ],
    ids=lambda config: config.model_type,
)
def test_transformers_models_load_from_a_folder(create, hf_folder, tmp_path, config):
    model = create("hf:any/name", hf_folder(config))
    check_structure(model, tmp_path)
    assert model.card.backbone.mean == [0.1, 0.2, 0.3]


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_resnet_has_the_six_usual_stages(create, library):
    stages = create(f"{library}:resnet18").stages()
    owners = [{name.split(".")[2] for name in stage.parameters} for stage in stages[:-1]]
    assert owners == [{"conv1", "bn1"}, {"layer1"}, {"layer2"}, {"layer3"}, {"layer4"}]


def test_every_stages_features_are_timms_own_feature_maps_averaged(create):
    model = create("timm:resnet18")
    maps = model.backbone.net.forward_intermediates(
        model.normalised(PICTURES), intermediates_only=True
    )
    expected = torch.cat([values.mean((2, 3)) for values in maps], dim=1)
    assert expected.shape == (3, 1024)
    torch.testing.assert_close(model.embed(PICTURES), expected)


def test_a_vits_stages_give_their_class_token_and_mean_patch(create, hf_folder):
    config = transformers.Dinov2WithRegistersConfig(patch_size=8, **SMALL_VIT)
    model = create("hf:any/name", hf_folder(config))
    states = model.backbone.net(model.normalised(PICTURES), output_hidden_states=True).hidden_states
    expected = [states[0][:, 5:].mean(1)]
    expected += [torch.cat([states[i][:, 0], states[i][:, 5:].mean(1)], dim=1) for i in (3, 6, 9)]
    torch.testing.assert_close(model.stage_features(PICTURES)[:-1], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "taps"),
    [
        ("xcit_nano_12_p16_224", "patch_embed blocks.3 blocks.7"),  # not its pos_embed
        ("coat_lite_tiny", "patch_embed1 patch_embed2 patch_embed3"),
    ],
)
def test_taps_lie_on_the_images_path_through_the_network(create, name, taps):
    assert create(f"timm:{name}").card.taps[:3] == [f"net.{tap}" for tap in taps.split()]


@pytest.mark.parametrize(
    ("name", "firsts"),
    [
        ("timm:vgg11", [0, 3, 6, 11, 16]),  # the convolutions that follow a pooling layer
        ("torchvision:vgg11_bn", [0, 4, 8, 15, 22]),
        ("torchvision:swin_t", [0, 1, 3, 5, 7]),
    ],
)
def test_vgg_and_swin_have_a_stage_for_each_resolution(name, firsts):
    with torch.device("meta"):  # VGG's weights are half a gigabyte
        backbone = rebuild_backbone(BackboneSpec(name=name, size=32, mean=[0], std=[1]))
    groups = backbone.groups(coarse=True)
    assert [int(group[0].split(".")[1]) for group in groups] == firsts
    assert [key for group in groups for key in group] == list(dict(backbone.net.named_parameters()))


def test_threads_that_share_a_model_each_get_their_own_features(create):
    model = create()
    pictures = [picture[None] for picture in PICTURES] * 30
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(model.embed, pictures))
    torch.testing.assert_close(together, [model.embed(picture) for picture in pictures])


@pytest.mark.parametrize(
    "change",
    [
        lambda card: {},
        lambda card: card | {"classes": card["classes"][1:]},
        lambda card: card | {"taps": ["net.nothing"]},
        lambda card: card | {"backbone": card["backbone"] | {"std": [0, 0, 0]}},
        lambda card: card | {"backbone": card["backbone"] | {"name": "timm:nothing"}},
    ],
)
def test_a_damaged_card_is_named(create, tmp_path, change):
    create().save(tmp_path / "model")
    path = tmp_path / "model/model.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(CalituneError, match=r"model\.json is damaged|damaged, or .* model\.json"):
        Classifier.load(tmp_path / "model")


def test_a_backbone_gets_its_own_mean_and_deviation(create):
    model = create("timm:test_vit")
    assert model.card.backbone.mean == model.card.backbone.std == [0.5] * 3
    expected = model.backbone.net(PICTURES.permute(0, 3, 1, 2) / 127.5 - 1)
    torch.testing.assert_close(model.stage_features(PICTURES)[-1], expected)


def test_a_vit_takes_local_weights_at_a_size_that_is_not_its_own(create, tmp_path):
    original = timm.create_model("test_vit")
    torch.nn.init.constant_(original.pos_embed, 0.25)
    save_file(original.state_dict(), tmp_path / "vit.safetensors")
    with progress.shown(said := io.StringIO()):
        model = create("timm:test_vit", str(tmp_path / "vit.safetensors"), size=45)
    assert "from 45 px to 48 px" in said.getvalue()
    torch.testing.assert_close(model.backbone.net.pos_embed, torch.full((1, 1 + 3 * 3, 64), 0.25))
    assert model(torch.zeros(2, 45, 45, 3)).shape == (2, 10)


def test_torchvision_weights_give_torchvisions_features(create, tmp_path):
    original = torchvision.models.resnet18().eval()
    torch.save(original.state_dict(), tmp_path / "resnet.pth")
    model = create("torchvision:resnet18", str(tmp_path / "resnet.pth"))
    original.fc = torch.nn.Identity()
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = original(normalise(PICTURES.permute(0, 3, 1, 2) / 255))
    torch.testing.assert_close(model.stage_features(PICTURES)[-1], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("saved", "message"), [("test_efficientnet", "missing"), ("resnet14t", "another shape")]
)
def test_weights_of_another_network_are_refused(create, tmp_path, saved, message):
    save_file(timm.create_model(saved).state_dict(), tmp_path / "other.safetensors")
    with pytest.raises(CalituneError, match=f"does not fit .*{message}"):
        create("timm:resnet10t", str(tmp_path / "other.safetensors"))


def test_weights_of_a_deeper_network_are_refused(create, tmp_path):
    save_file(timm.create_model("test_vit", depth=7).state_dict(), tmp_path / "deep.safetensors")
    with pytest.raises(CalituneError, match=r"no place for blocks\.6"):
        create("timm:test_vit", str(tmp_path / "deep.safetensors"))


def test_missing_and_damaged_weights_are_named(create, tmp_path):
    with pytest.raises(CalituneError, match="no file pretraind"):
        create(weights="pretraind")
    (tmp_path / "page.pth").write_text("<html>")
    with pytest.raises(CalituneError, match=r"page\.pth is no safetensors file"):
        create(weights=str(tmp_path / "page.pth"))


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("timm:resnet18.a1_in1", "timm:resnet18.a1_in1k"),
        ("timm:resnt50", "timm:resnet50"),
        ("torchvision:efficientnetb0", "torchvision:efficientnet_b0"),
    ],
)
def test_an_unknown_name_gets_close_matches(create, name, match):
    with pytest.raises(CalituneError, match=f"Close matches: .*{match}"):
        create(name)


def test_a_failed_download_points_to_local_weights_and_close_names():
    with (
        pytest.raises(CalituneError, match=r"hf:microsoft/resnet-50\. To use local weights"),
        fetching("hf:microsoft/resnet50", similar=["microsoft/resnet-50"]),
    ):
        raise ConnectionError
