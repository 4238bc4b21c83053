"""Try many architectures on random weights: create, probe, train one step, save and load.

    python -m scripts.sweep_backbones [--onnx] [NAME ...]

Each runs in a process of its own, so that a crash in a kernel is one more line of the result.
An `hf:` name here is a model type, such as hf:dinov2, built small and saved in a scratch folder.
"""

import argparse
import json
import multiprocessing
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.pool import Pool
from calitune.core.shape import Shape
from calitune.core.split import Split
from calitune.finetune.batchnorm import estimate_statistics
from calitune.finetune.loop import train
from calitune.finetune.params import FinetuneParams
from calitune.finetune.recipe import resolve
from calitune.network.classifier import Classifier
from calitune.network.inference import features_of, fuse_batchnorm, logits_of
from calitune.network.norms import batch_norms
from calitune.network.params import ModelParams
from calitune.probe.probe import pool_features, solve_probe

TIMM = """
    resnet18 resnetv2_18 densenet121 regnetx_002 efficientnet_b0 tf_efficientnetv2_b0
    mobilenetv3_small_050 mobilenetv4_conv_small ghostnet_050 convnext_atto repvgg_a0 mobileone_s0
    fastvit_t8 vgg11 vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224
    vit_small_patch16_dinov3 swin_tiny_patch4_window7_224 levit_128s cait_xxs24_224 hiera_tiny_224
    xcit_nano_12_p16_224 maxvit_pico_rw_256 mobilevit_xxs efficientvit_b0 pvt_v2_b0 poolformer_s12
    mixer_s32_224
"""
TORCHVISION = """
    resnet18 alexnet densenet121 regnet_x_400mf efficientnet_b0 mobilenet_v3_small mnasnet0_5
    shufflenet_v2_x0_5 convnext_tiny swin_t vit_b_32
"""
_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_VIT |= {"num_hidden_layers": 4}
_STAGES = {"hidden_sizes": [32] * 4, "depths": [1] * 4}
TRANSFORMERS: dict[str, dict] = {
    **dict.fromkeys(["vit", "deit", "beit", "vit_mae", "dinov2", "dinov3_vit"], _VIT),
    **dict.fromkeys(["clip_vision_model", "siglip_vision_model"], _VIT),
    **dict.fromkeys(["resnet", "convnextv2", "poolformer"], _STAGES),
    "swin": {"embed_dim": 12, "depths": [1] * 4, "window_size": 2},  # 7 would need 224 px
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    "mobilenet_v2": {},
    "mobilevit": {},
}
NAMES = [
    *(f"timm:{name}" for name in TIMM.split()),
    *(f"torchvision:{name}" for name in TORCHVISION.split()),
    *(f"hf:{name}" for name in TRANSFORMERS),
]
SIZE = Shape(64, 64)
LIMIT = 600  # seconds for one architecture


def check(name: str, onnx: bool) -> None:
    info = DatasetInfo(classes=["a", "b"], preprocessing=Preprocessing(size=SIZE, fit="squash"))
    pool = Pool.of(_noise(seed=0), _noise(seed=1))
    images = pool.split.batch(pool.validation)
    with TemporaryDirectory() as scratch:
        blank = Classifier.create(_params(name, Path(scratch)), info, seed=0).place()
        # As in a pretrained network. Otherwise the activations of some fade to nothing.
        norms = list(batch_norms(blank).values())
        for norm in norms:
            torch.nn.init.ones_(norm.weight)
        estimate_statistics(blank, norms, torch.from_numpy(np.asarray(pool.split.images)))
        probe, *_ = solve_probe(blank, pool_features(blank, pool), pool, "all")
        assert len(probe.widths) == len(probe.stages()) - 1 > 2, "a backbone stage has no features"

        settings = FinetuneParams(epochs=1, bn_policy="frozen_stats", precision="float32")
        model = train(probe, resolve(settings, probe, len(pool.training), []), pool, seed=0).model
        for before, after in zip(probe.stages(), model.stages(), strict=True):
            pairs = zip(before.parameters.values(), after.parameters.values(), strict=True)
            assert not all(torch.equal(*pair) for pair in pairs), f"{after.name} did not train"

        model.save(Path(scratch, "model"))
        loaded = Classifier.load(Path(scratch, "model")).place()
        _require_same(logits_of(fuse_batchnorm(loaded), images), logits_of(model, images))
        if onnx:
            exported = _features_by_onnx(Classifier.load(Path(scratch, "model")), images)
            _require_same(exported, features_of(model, images))
    print(f"{name}: passes at {model.card.backbone.size} px, features {model.widths}", flush=True)


def _noise(seed: int) -> Split:
    images = np.random.default_rng(seed).integers(256, size=(4, *SIZE, 3), dtype=np.uint8)
    images[1::2] //= 2  # the second class is darker
    return Split(images, np.arange(4) % 2, pd.DataFrame({"id": [f"{seed}/{i}" for i in range(4)]}))


def _params(name: str, scratch: Path) -> ModelParams:
    library, _, model_type = name.partition(":")
    if library != "hf":
        return ModelParams(backbone=name, weights="random")
    config = transformers.AutoConfig.for_model(model_type, **TRANSFORMERS.get(model_type, {}))
    transformers.AutoModel.from_config(config).save_pretrained(scratch)
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (scratch / "preprocessor_config.json").write_text(json.dumps(processor), encoding="utf-8")
    return ModelParams(backbone=name, weights=str(scratch))


def _require_same(ours: np.ndarray, expected: np.ndarray) -> None:
    error = np.abs(ours - expected).max() / np.abs(expected).max()
    assert error < 1e-3, f"the outputs differ by {error:.1g} of their size"


class _Embedding(torch.nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        return self.model.embed(pictures)


def _features_by_onnx(model: Classifier, images: np.ndarray) -> np.ndarray:
    """Traced on two pictures and run on more, as `calitune export` does."""
    with sdpa_kernel(SDPBackend.MATH):  # a fused kernel's strides stop the exporter on Swin
        program = torch.onnx.export(
            _Embedding(model).eval(),
            (torch.from_numpy(images[:2]),),
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program(torch.from_numpy(images))[0].numpy()


def _reporting(name: str, onnx: bool) -> None:
    transformers.logging.disable_progress_bar()
    try:
        check(name, onnx)
    except Exception as error:
        sys.exit(f"{name}: FAILS with {type(error).__name__}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Try architectures on random weights.")
    parser.add_argument("names", nargs="*", default=NAMES, help="by default, all that are listed")
    parser.add_argument("--onnx", action="store_true", help="also export each; this is slow")
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")  # imports once, for all of them
    context.set_forkserver_preload(
        ["calitune.finetune.loop", "timm", "transformers.modeling_utils"]
    )
    passed = 0
    for name in options.names:
        process = context.Process(target=_reporting, args=(name, options.onnx))
        process.start()
        process.join(LIMIT)
        process.kill()
        process.join()
        passed += process.exitcode == 0
        if process.exitcode and process.exitcode < 0:
            print(f"{name}: FAILS, ended by signal {-process.exitcode}", file=sys.stderr)
    print(f"{passed} of {len(options.names)} pass.")
    sys.exit(passed < len(options.names))


if __name__ == "__main__":
    main()
