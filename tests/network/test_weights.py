"""Weights as users bring them: they load as they were saved, or the cause is named."""

import io
import json
from argparse import Namespace
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import load_file, save_file

from calitune.bundle import open_bundle
from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.split import Split
from calitune.network.backbones import rebuild_backbone
from calitune.network.backbones.uninitialised import Uninitialised
from calitune.reporting.page import Contents, render
from tests.evaluation.simulated import evaluated, two_classes
from tests.network.test_families import PICTURES, VIT, reloaded


@pytest.fixture(scope="module")
def trained():
    """A network whose every tensor differs from a new one's."""
    net, random = timm.create_model("test_resnet").eval(), torch.manual_seed(1)
    for tensor in net.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.1 * torch.rand(tensor.shape, generator=random))
    return net


@pytest.fixture
def saved(tmp_path):
    def saved(checkpoint):
        torch.save(checkpoint, tmp_path / "last.ckpt")
        return str(tmp_path / "last.ckpt")

    return saved


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def features(model):
    return model.stage_features(PICTURES)[-1]


WRAPPERS = {
    "lightning": lambda state: {"epoch": 3, "state_dict": under("model.", state)},
    "compiled": lambda state: under("_orig_mod.", state),
    "compiled in lightning": lambda state: {"state_dict": under("net._orig_mod.module.", state)},
    "compiled by stage": lambda s: {k.replace("layer2.", "layer2._orig_mod."): s[k] for k in s},
    "timm's train.py": lambda state: {"args": Namespace(lr=0.1), "state_dict": state},
    "pytorch's tutorial": lambda state: {
        "model_state_dict": state,
        "optimizer_state_dict": {"state": {0: {"exp_avg": torch.ones(1)}}},
    },
    "another head": lambda s: {k.replace("fc.", "fc.3."): s[k] for k in s},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_checkpoint_gives_the_features_that_it_gave(create, trained, saved, wrapper):
    model = create("timm:test_resnet", saved(WRAPPERS[wrapper](trained.state_dict())))
    expected = trained.forward_features(model.normalised(PICTURES)).mean((2, 3))
    torch.testing.assert_close(features(model), expected)


def test_torchvision_unwraps_by_the_same_rule_and_names_what_lies_beside(create, saved):
    state = torchvision.models.shufflenet_v2_x0_5().state_dict()
    path = saved({"state_dict": under("model.", state) | {"loss.weight": torch.ones(2)}})
    with progress.shown(said := io.StringIO()):
        loaded = create("torchvision:shufflenet_v2_x0_5", path).backbone.net.state_dict()
    assert all(torch.equal(loaded[key], state[key]) for key in loaded)
    assert "Not used: loss.weight" in said.getvalue()


def test_transformers_unwraps_by_the_same_rule(create, hf_folder, saved):
    folder = hf_folder(config := transformers.ViTConfig(**VIT))
    net = transformers.ViTForImageClassification(config).eval()
    model = create(f"hf:{folder}", saved({"state_dict": under("model.", net.state_dict())}))
    expected = net.vit(model.normalised(PICTURES)).last_hidden_state[:, 0]
    torch.testing.assert_close(features(model)[:, :16], expected)


def test_layer_scales_that_the_network_lacks_are_refused(create, saved):
    state = timm.create_model("test_vit", init_values=0.1).state_dict()
    with pytest.raises(CalituneError, match=r"no place for blocks\.0\.ls1\.gamma, .* 10 more"):
        create("timm:test_vit", saved(state))


def test_a_transformers_folder_with_spare_or_misshapen_tensors_is_refused(create, hf_folder):
    for change, message in [
        ({"num_hidden_layers": 3}, r"no place for \S*\.3\."),
        ({"intermediate_size": 8}, "another shape"),
    ]:
        folder = hf_folder(transformers.ViTConfig(**VIT))
        transformers.ViTConfig(**VIT | change).save_pretrained(folder)
        with pytest.raises(CalituneError, match=message):
            create("hf:any/name", folder)


def test_what_cannot_be_loaded_is_described(create, trained, saved):
    state = trained.state_dict()
    for checkpoint, message in [
        ({"a.kernel": torch.ones(1)}, r"such as conv1\.0\.weight\. The file has a\.kernel\."),
        ({"student": state, "teacher": state}, r"2 such networks, under 'student\.', 'teacher\.'"),
        ({"state_dict": state, "rate": Fraction(1, 2)}, r"objects \(fractions\.Fraction\)"),
        (trained, r"Python objects .* torch\.save\(model\.state_dict\(\)"),
    ]:
        with pytest.raises(CalituneError, match=message) as raised:
            create("timm:test_resnet", saved(checkpoint))
        assert "weights_only" not in str(raised.value)


def test_no_pickle_is_run(create, saved, tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(CalituneError, match="Python objects"):
        create("timm:test_resnet", saved({"state_dict": {}, "extra": Writes()}))
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def timm_folder(tmp_path):
    """As `save_for_hf` writes it, for a network with arguments and a normalisation of its own."""
    own = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "license": "cc-by-nc-4.0"}
    net = timm.create_model("test_vit", depth=4, img_size=32).eval()
    config = {"architecture": "test_vit", "model_args": {"depth": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": own}))
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    normalised = torchvision.transforms.Normalize(own["mean"], own["std"])
    tokens = net.forward_features(normalised(PICTURES.permute(0, 3, 1, 2) / 255))
    return tmp_path, net.forward_head(tokens, pre_logits=True)


@pytest.mark.parametrize("name", ["timm:test_vit.r160_in1k", "timm:hf-hub:never/asked"])
@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_a_folder_of_timms_brings_its_own_configuration(create, timm_folder, name, file):
    folder, expected = timm_folder
    model = reloaded(create(name, str(folder / file)), folder)
    torch.testing.assert_close(features(model), expected)
    assert model.card.backbone.licence == "cc-by-nc-4.0"


def test_a_folder_of_another_architecture_gives_its_name(create, timm_folder):
    with pytest.raises(CalituneError, match=r"Set model\.backbone to timm:test_vit\."):
        create("timm:test_vit2", str(timm_folder[0]))


@pytest.mark.parametrize("library", ["timm", "hf"])
def test_a_saved_model_starts_another(create, timm_folder, hf_folder, tmp_path, library):
    name, source = "timm:test_vit", str(timm_folder[0])
    if library == "hf":
        name, source = "hf:never/asked", hf_folder(transformers.ViTConfig(**VIT))
    first = create(name, source).rebuilt(features="all")
    first.save(tmp_path / "first")
    for path in (tmp_path / "first", tmp_path / "first/weights.safetensors"):
        second = create(name, str(path))
        assert second.card.backbone == first.card.backbone
        assert torch.equal(second.embed(PICTURES), first.embed(PICTURES))
    assert create(name, str(path), size=64)(PICTURES).shape == (3, 10)


def test_a_vit_that_was_saved_for_a_rectangle_keeps_its_positions(create, tmp_path):
    first = create("timm:test_vit", size=[32, 128])  # as many patches as a square of 64 px
    first.backbone.net.pos_embed.data[:, 1:] = torch.arange(2.0).repeat_interleave(8)[:, None]
    first.save(tmp_path / "first")
    for size, columns in [([32, 128], 8), ([32, 48], 3), (64, 4)]:
        positions = create("timm:test_vit", str(tmp_path / "first"), size).backbone.net.pos_embed
        grid = positions[0, 1:, 0].view(-1, columns)
        torch.testing.assert_close(grid, grid[:, :1].expand_as(grid))
        assert grid[0, 0] < 0.1 and grid[-1, 0] > 0.9


def test_the_licence_reaches_the_bundle_and_the_next_model(create, probe, make_bundle, pool):
    stated = timm.get_pretrained_cfg("resnet18.a1_in1k").license
    folder = make_bundle(probe.model, pool)
    assert open_bundle(folder).provenance.licence == stated == "apache-2.0"
    assert create("timm:resnet18", str(folder)).card.backbone.licence == stated


def test_the_report_states_the_licence_or_that_there_is_none(made):
    test = two_classes(1, 40)
    pictures = Split(np.zeros((40, 8, 8, 3), np.uint8), test.targets, test.rows)
    run = Contents(evaluated(two_classes(0, 100), test)[0], [], pictures)
    for licence, words in [("cc-by-nc-4.0", "cc-by-nc-4.0"), (None, "No licence came")]:
        provenance = open_bundle(made).provenance.replace(licence=licence)
        assert words in render(replace(run, provenance=provenance))


def test_no_licence_is_claimed_for_random_weights_or_a_bare_file(create, trained, saved):
    for source in ("random", saved(trained.state_dict())):
        assert create("timm:test_resnet", source).card.backbone.licence is None


def test_a_transformers_model_has_the_licence_of_its_readme(create, hf_folder):
    folder = hf_folder(transformers.ViTConfig(**VIT))
    assert create("hf:any/name", folder).card.backbone.licence is None
    Path(folder, "README.md").write_text("---\nlicense: other\nlicense_name: dinov3-license\n---\n")
    assert create("hf:any/name", folder).card.backbone.licence == "dinov3-license"


@pytest.mark.parametrize("name", ["timm:test_resnet", "timm:test_convnext", "timm:test_vit"])
def test_a_network_for_saved_weights_draws_none(create, tmp_path, name):
    model = create(name)
    before = torch.get_rng_state()
    rebuild_backbone(model.card.backbone)
    assert torch.equal(torch.get_rng_state(), before)
    model.save(tmp_path / "model")
    again = create(name, str(tmp_path / "model")).backbone.state_dict()
    stored = load_file(tmp_path / "model/weights.safetensors")
    assert all(torch.equal(stored[f"backbone.{key}"], again[key]) for key in again)


def test_only_parameters_go_without_their_random_values():
    with Uninitialised():
        layer, buffer = torch.nn.Linear(4, 4), torch.empty(4).uniform_(1, 2)
    assert not layer.weight.any() and buffer.all() and torch.nn.Linear(4, 4).weight.any()
