import pytest
import torch

from calitune.finetune.learning_rates import peak_learning_rates, schedule
from calitune.finetune.loop import batches
from calitune.finetune.trainer import Trainer


def by_part(parts, rates):
    found = [{rates[name] for name in part.parameters} for part in parts]
    assert all(len(values) == 1 for values in found)
    return [values.pop() for values in found]


def test_the_stage_scheme_decays_the_rate_once_per_stage(tiny):
    rates = by_part(tiny.stages(), peak_learning_rates(tiny, "stage", 1.0, 0.3))
    assert rates == pytest.approx([0.00243, 0.0081, 0.027, 0.09, 0.3, 1])


def test_the_layer_scheme_decays_the_rate_once_per_block(create):
    vit = create("timm:vit_tiny_patch16_224")
    rates = peak_learning_rates(vit, "layer", 1.0, 0.75)
    assert rates["backbone.net.blocks.0.attn.qkv.weight"] == pytest.approx(0.0422, abs=5e-5)
    assert rates["backbone.net.cls_token"] == rates["backbone.net.pos_embed"] == 0.75**12
    assert by_part(vit.layers(), rates) == [0.75 ** (12 - k) for k in range(13)] + [1]


def test_the_table_scheme_gives_fixed_ratios_between_stages(tiny):
    rates = by_part(tiny.stages(), peak_learning_rates(tiny, "table", 3.0, 0.5))
    assert rates == pytest.approx([0.03, 0.03, 0.3, 1, 3, 3])


def test_the_schedule_rises_then_follows_pytorchs_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=16)
    expected = [0.25, 0.5, 0.75, 1.0]
    for _ in range(16):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert [schedule(step, 20, warmup=0.2) for step in range(20)] == pytest.approx(expected)


def test_ratios_between_stages_hold_at_every_step(tiny, digits, recipe_for):
    trainer = Trainer(tiny, recipe_for(tiny, base_lr=0.01, decay=0.5))
    trainer.open_stages(range(6))
    for step, batch in enumerate(batches(320, 10, seed=0, epoch=0)):
        trainer.step(digits[0], *batch, factor := schedule(step, 10, warmup=0.3))
        used = sorted({group["lr"] for group in trainer.optimizer.param_groups})
        assert used == pytest.approx([0.01 * factor * 0.5**depth for depth in range(5, -1, -1)])
