import ast
import copy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from calitune import inspect_training
from calitune.core import fingerprints
from calitune.core.errors import CalituneError
from calitune.core.paths import PACKAGE
from calitune.core.pool import Fold, Pool
from calitune.finetune import loop
from calitune.finetune.checkpoint import Checkpoint, fingerprint
from calitune.finetune.loop import batches
from calitune.finetune.params import FinetuneParams
from calitune.finetune.run import choose_recipe, finetune
from calitune.finetune.trainer import Trainer
from calitune.network.classifier import Classifier
from calitune.network.heatmaps import heat_of
from calitune.network.inference import features_of, fuse_batchnorm, logits_of
from calitune.network.norms import batch_norms
from calitune.probe.probe import train_probe
from tests.checks.diagnosing import diagnosed


@pytest.fixture
def train(tiny, digits, recipe_for):
    def train(images=320, checkpoint=None, seed=0, **settings):
        recipe = recipe_for(tiny, **{"epochs": 2} | settings)
        pool = Pool.of(digits[0].sample(images), digits[1])
        return loop.train(tiny, recipe, pool, seed, checkpoint)

    return train


def changed(before, after):
    old = before.state_dict()
    return {name for name, value in after.state_dict().items() if not torch.equal(value, old[name])}


@pytest.mark.parametrize(
    ("policy", "moved"),
    [
        ("train", {"running_mean", "running_var", "num_batches_tracked", "weight", "bias"}),
        ("frozen_stats", {"weight", "bias"}),
        ("frozen", set()),
    ],
)
def test_a_bn_policy_holds_bit_for_bit_across_epochs_and_validation(tiny, train, policy, moved):
    names = changed(tiny, train(bn_policy=policy).model)
    assert {name.rpartition(".")[2] for name in names if ".bn" in name} == moved
    assert "backbone.net.conv1.0.weight" in names


@pytest.mark.parametrize("backbone", ["timm:test_convnext", "timm:test_vit"])
def test_frozen_also_fixes_layernorm(create, digits, recipe_for, backbone):
    model, few = create(backbone), Pool.of(digits[0].sample(16), digits[1].sample(10))
    norms = {name for name, m in model.named_modules() if isinstance(m, torch.nn.LayerNorm)}
    frozen, trained = (
        changed(model, loop.train(model, recipe_for(model, epochs=1, bn_policy=p), few, 0).model)
        for p in ("frozen", "frozen_stats")
    )
    of_norms = {f"{name}.{part}" for name in norms for part in ("weight", "bias")}
    assert of_norms & trained and frozen == trained - of_norms


@pytest.mark.parametrize(("policy", "sizes"), [("frozen_stats", [7, 7, 6]), ("train", [20])])
def test_a_batch_in_parts_takes_the_whole_batchs_step(
    tiny, digits, recipe_for, monkeypatch, policy, sizes
):
    recipe = recipe_for(tiny, optimizer="sgd", bn_policy=policy, clip_gradients=False, base_lr=1e-3)

    def step():
        trainer, seen = Trainer(copy.deepcopy(tiny), recipe), []
        trainer.model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        trainer.open_stages(range(6))
        sums = trainer.step(digits[0], *batches(320, 16, 0, 0)[0], 1.0)
        return seen, sums, parameters_to_vector(trainer.model.parameters())

    _, sums, whole = step()
    monkeypatch.setattr("calitune.finetune.trainer.PIXELS_PER_PART", 8 * 32**2)
    seen, sums_of_parts, in_parts = step()
    assert seen == sizes
    torch.testing.assert_close(sums_of_parts, sums)
    start = parameters_to_vector(tiny.parameters())
    assert torch.dist(in_parts, whole) < 1e-3 * torch.dist(start, whole)


def test_validation_between_two_steps_leaves_each_layer_in_its_mode(tiny, digits, recipe_for):
    Trainer(tiny, recipe_for(tiny, bn_policy="train")).open_stages(range(3, 6))
    modes = [norm.training for norm in batch_norms(tiny).values()]
    logits_of(tiny, digits[1].images[:2])
    assert [norm.training for norm in batch_norms(tiny).values()] == modes
    assert tiny.training and set(modes) == {True, False}


def test_batch_statistics_of_one_image_are_refused(train):
    with pytest.raises(CalituneError, match="batch_size of 2 or more"):
        train(bn_policy="train", batch_size=1)


def test_frozen_stages_keep_their_weights_and_statistics(tiny, train):
    run = train(freeze_stages=2, bn_policy="train")
    moved = {name.split(".")[2] for name in changed(tiny, run.model) if "backbone" in name}
    assert moved == {"layer2", "layer3", "layer4"}
    trainable = sum(p.numel() for stage in tiny.stages()[2:] for p in stage.parameters.values())
    assert (run.done.cost.trainable_parameters, run.done.cost.images_seen) == (trainable, 640)


def test_the_loop_matches_a_plain_pytorch_loop(tiny, digits, train):
    settings = {"base_lr": 1e-4, "decay": 1, "warmup": 0, "weight_decay": 0, "batch_size": 80}
    run = train(optimizer="sgd", clip_gradients=False, **settings)
    plain = copy.deepcopy(tiny).eval()
    optimizer = torch.optim.SGD(plain.parameters(), 1e-4, momentum=0.9, nesterov=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for rows, _ in batches(320, 4, 0, epoch=0) + batches(320, 4, 0, epoch=1):
        x, y = torch.from_numpy(digits[0].images[rows]), torch.from_numpy(digits[0].targets[rows])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(plain(x), y, label_smoothing=0.1).backward()
        optimizer.step()
        cosine.step()
    ours, theirs, start = (
        torch.cat([p.flatten() for p in model.parameters()]) for model in (run.model, plain, tiny)
    )
    assert torch.dist(ours, theirs) < 0.01 * torch.dist(start, theirs)


@pytest.mark.parametrize(
    ("epochs", "lowest"),
    [(6, [4] * 5 + [3] * 5 + [2] * 5 + [1] * 5 + [0] * 10), (2, [4, 4, 3, 3, 2, 2, 1, 1, 0, 0])],
)
def test_progressive_unfreezing_keeps_the_optimizer_right(tiny, digits, recipe_for, epochs, lowest):
    trainer = Trainer(tiny, recipe_for(tiny, unfreeze="progressive", epochs=epochs, batch_size=4))
    for step, expected in enumerate(lowest):
        trainer.open_stages(trainer.recipe.stages_at(step, images=20, stages=6))
        trainer.step(digits[0], *batches(320, 80, 0, step)[0], 1.0)
        seen = inspect_training(tiny, trainer.optimizer)
        assert seen.optimizer_matches
        assert [stage.trainable > 0 for stage in seen.stages] == [i >= expected for i in range(6)]
    assert trainer.optimizer.state[tiny.head.weight]["step"] == len(lowest)


@pytest.mark.parametrize("images", [33, 11])
def test_an_odd_or_tiny_training_set_trains(train, images):
    assert train(images, bn_policy="train", batch_size=32).done.cost.images_seen == 2 * images


def test_no_epochs_leave_the_probe_as_it_is(tiny, train):
    run = train(epochs=0)
    assert (changed(tiny, run.model), run.done.history) == (set(), [])


def test_the_seed_alone_decides_the_result(train):
    first = train(head="mlp", flips="all").model
    assert not changed(first, train(head="mlp", flips="all").model)
    assert changed(first, train(head="mlp", flips="all", seed=1).model)


def test_augment_reaches_training_and_not_validation(train, digits):
    plain, inverted = (train(32, epochs=1, augment=each) for each in ([], [{"RandomInvert": {}}]))
    assert changed(plain.model, inverted.model)
    expected = logits_of(inverted.model, digits[1].images)
    np.testing.assert_allclose(inverted.val_logits, expected, atol=1e-4)


def test_bfloat16_trains_like_float32_and_keeps_float32_weights(probe, digits, recipe_for):
    pool = Pool.of(digits[0].sample(64), digits[1].sample(20))
    exact, rough = (
        loop.train(probe.model, recipe_for(probe.model, epochs=1, precision=precision), pool, 0)
        for precision in ("float32", "bfloat16")
    )
    assert changed(exact.model, rough.model)
    assert {p.dtype for p in rough.model.parameters()} == {torch.float32}
    assert rough.done.history[0].train_loss == pytest.approx(
        exact.done.history[0].train_loss, rel=0.05
    )


def test_the_saved_features_and_logits_are_those_of_the_last_epochs_model(tiny, pool, recipe_for):
    fewer = pool.only(Fold(pool.training[:64], pool.validation[::2]))
    start = train_probe(tiny, fewer, "all")
    tuned = finetune(start, fewer, recipe_for(start.model, epochs=2), seed=0)
    features = features_of(tuned.model, pool.split.images)
    np.testing.assert_allclose(tuned.features, features, atol=1e-4)
    logits = logits_of(tuned.model, fewer.split.take(fewer.validation).images)
    np.testing.assert_allclose(tuned.val.logits, logits, atol=1e-4)


def test_a_loss_that_is_not_finite_names_the_rate(train):
    with pytest.raises(CalituneError, match=r"finetune\.base_lr \(1e\+06\)"):
        train(optimizer="sgd", base_lr=1e6, clip_gradients=False)


@pytest.mark.slow
def test_training_from_scratch_learns(create, pool, recipe_for):
    model = create()
    run = loop.train(model, recipe_for(model, epochs=15), pool, seed=0)
    assert run.done.history[-1].val_accuracy > 0.8


def test_groupnorm_and_a_hidden_layer_survive_saving(train, digits, tmp_path):
    model = train(bn_policy="groupnorm", head="mlp").model
    model.save(tmp_path / "model")
    pictures = torch.from_numpy(digits[1].images)
    torch.testing.assert_close(Classifier.load(tmp_path / "model")(pictures), model(pictures))


@pytest.mark.slow
@pytest.mark.parametrize("stop_after", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"unfreeze": "progressive", "head": "mlp", "bn_policy": "train", "flips": "all"},
        {"optimizer": "sgd", "bn_policy": "groupnorm", "unfreeze": "progressive"},
        {"images": 64, "augment": ["TrivialAugmentWide", {"RandomErasing": {"value": "random"}}]},
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(train, tmp_path, settings, stop_after):
    class Interrupted(Checkpoint):
        def save(self, tensors, done):
            super().save(tensors, done)
            if done.epochs == stop_after:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=Interrupted(tmp_path / "state"), epochs=3, **settings)
    # Interrupted again if it repeated that epoch.
    resumed = train(checkpoint=Interrupted(tmp_path / "state"), epochs=3, **settings)
    unbroken = train(epochs=3, **settings)
    assert not changed(unbroken.model, resumed.model)
    assert resumed.done.history == unbroken.done.history


@pytest.mark.parametrize("share", [0.0, 0.001, 0.5, 0.99])
def test_a_checkpoint_with_a_block_of_zeros_starts_again(train, tmp_path, share):
    checkpoint = Checkpoint(tmp_path / "state")
    whole = train(64, checkpoint, epochs=1)
    content = bytearray(checkpoint.path.read_bytes())
    start = int(share * len(content))
    content[start : start + 4096] = bytes(4096)
    checkpoint.path.write_bytes(content)
    assert checkpoint.load() is None
    assert not changed(whole.model, train(64, checkpoint, epochs=1).model)


def test_other_inputs_have_another_fingerprint(tiny, pool, digits):
    first = fingerprint(tiny, pool, {"base_lr": 1})
    assert fingerprint(copy.deepcopy(tiny), Pool.of(*digits), {"base_lr": 1}) == first
    darker = replace(digits[0], images=digits[0].images // 2)
    others = {
        fingerprint(tiny, pool, {"base_lr": 2}),
        fingerprint(tiny, pool.cross_validated(), {"base_lr": 1}),
        fingerprint(tiny, Pool.of(darker, digits[1]), {"base_lr": 1}),
        fingerprint(tiny.rebuilt(), pool, {"base_lr": 1}),
    }
    assert len(others - {first}) == 4


def files_imported_by(module):
    """The package's files that `module` needs, directly or not."""
    found, waiting = set(), [module]
    while waiting:
        path = Path(*waiting.pop().split(".")[1:])
        for file in {path.with_suffix(".py"), path / "__init__.py"} - found:
            if (PACKAGE / file).is_file():
                found.add(file)
                for node in ast.walk(ast.parse((PACKAGE / file).read_bytes())):
                    if isinstance(node, ast.ImportFrom) and node.module.startswith("calitune."):
                        waiting += [node.module, *(f"{node.module}.{a.name}" for a in node.names)]
    return found


def test_an_edit_to_any_code_that_trains_gives_another_fingerprint(
    tiny, pool, tmp_path, monkeypatch
):
    files = files_imported_by("calitune.finetune.run")
    assert Path("core/task.py") in files  # which has the loss
    package = shutil.copytree(PACKAGE, tmp_path / "calitune")
    monkeypatch.setattr(fingerprints, "PACKAGE", package)
    seen = {fingerprint(tiny, pool, None)}
    for file in files:
        (package / file).write_text("# edited")
        seen.add(fingerprint(tiny, pool, None))
    (tmp_path / "finetune.py").write_text("# the stage's script, edited")
    monkeypatch.setattr("calitune.finetune.checkpoint.SCRIPT", tmp_path / "finetune.py")
    assert len(seen | {fingerprint(tiny, pool, None)}) == 2 + len(files)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "policy"), [(torch.no_grad, "train"), (torch.inference_mode, "groupnorm")]
)
def test_a_caller_who_turned_gradients_off_gets_the_same_run(
    create, digits, tmp_path, mode, policy
):
    pool = Pool.of(digits[0].sample(30), digits[1].sample(10))
    params = FinetuneParams(epochs=1, bn_policy=policy)

    def run():
        blank = create().place()
        blank.update_card(pretrained=True)
        probe = train_probe(blank, pool, "all")
        tuned = finetune(probe, pool, choose_recipe(probe, pool, params), seed=0)
        diagnosed(probe, tuned, pool)
        tuned.model.save(tmp_path / "model")
        model = fuse_batchnorm(Classifier.load(tmp_path / "model").place())
        return tuned.val.logits, heat_of(model, digits[1].images[:2], digits[1].targets[:2])

    with mode():
        without = run()
        assert not torch.is_grad_enabled()
    np.testing.assert_equal(without, run())
