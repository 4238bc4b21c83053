"""The paths for GPUs, as far as they can be checked without one.

PyTorch's fake tensors have a shape and a device but no values, and refuse to mix devices as real
ones do. They have no public name. The meta device does, but it lets CPU tensors into convolutions.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from calitune.core.errors import CalituneError
from calitune.core.pool import Pool
from calitune.finetune import loop, processes
from calitune.network import classifier
from calitune.network.device import _apple_gpu, choose_device, exact_kernels
from calitune.network.feature_cache import apply_model
from calitune.network.norms import swap_in_groupnorm
from calitune.probe.probe import train_probe

CUDA = torch.device("cuda", 0)


class WithoutValues(TorchFunctionMode):
    """Stands in for the few calls that need real values or a driver."""

    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)
        self.losses, self.trained = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name == "pin_memory":
            return args[0]
        if args and isinstance(args[0], FakeTensor):
            if name == "numpy":
                assert args[0].is_cpu, "only a CPU tensor converts to NumPy"
                return self.random.random(args[0].shape, np.float32)
            if name == "__deepcopy__":
                return like(args[0], args[0].detach().clone())
            if name in ("item", "tolist"):
                return self.random.random(args[0].shape).tolist()
            if name == "backward":  # PyTorch itself puts each gradient beside its parameter
                self.losses.append(args[0])
                for parameter in self.trained:
                    parameter.grad = torch.zeros_like(parameter)
                return None
            if name == "requires_grad_" and args[1:] != (False,):
                self.trained.append(args[0])
        return function(*args, **(kwargs or {}))


def like(old, new):
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def move(model, device):
    """`Module.to`, which cannot swap fake tensors in place."""
    for layer in model.modules():
        for name, old in (*layer.named_parameters("", False), *layer.named_buffers("", False)):
            setattr(layer, name, like(old, old.detach().to(device)))
    return model


@pytest.fixture
def on_fake_cuda(monkeypatch):
    @contextmanager
    def on_fake_cuda():
        monkeypatch.setattr(classifier, "choose_device", lambda: CUDA)
        monkeypatch.setattr(nn.Module, "to", move)
        with FakeTensorMode(allow_non_fake_inputs=True), WithoutValues() as mode:
            yield mode

    return on_fake_cuda


@pytest.fixture
def few(digits):
    return Pool.of(*(split.take(np.arange(20)) for split in digits))


@pytest.mark.parametrize("policy", ["train", "frozen_stats", "frozen", "groupnorm"])
def test_a_whole_run_keeps_its_tensors_on_the_gpu(on_fake_cuda, tiny, few, recipe_for, policy):
    settings = {"epochs": 1, "batch_size": 20, "head": "mlp", "flips": "all", "shift": 0.1}
    recipe = recipe_for(tiny, bn_policy=policy, **settings)
    with on_fake_cuda() as mode:
        probe = train_probe(tiny.place(), few, "all").model
        model = loop.train(probe, recipe, few, seed=0).model
        outputs, _ = apply_model(model, few.split)
    assert {t.device for t in (*model.parameters(), *model.buffers(), *mode.losses)} == {CUDA}
    assert mode.losses and mode.trained and outputs.logits.shape == (40, 10)


def test_a_tensor_left_on_the_cpu_would_be_noticed(on_fake_cuda, tiny, few):
    with on_fake_cuda(), pytest.raises(RuntimeError, match="device"):
        tiny.place().std = torch.ones(3)
        apply_model(tiny, few.split)


def test_a_transformer_runs_on_the_gpu(on_fake_cuda, create, hf_folder, few):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTMAEConfig(num_hidden_layers=2, image_size=32, patch_size=8, **sizes)
    model = create("hf:any/name", hf_folder(config))
    with on_fake_cuda():
        assert apply_model(model.place(), few.split)[0].logits.shape == (40, 10)


def test_groupnorm_for_a_batchnorm_without_weights_is_made_beside_it():
    model = nn.Sequential(nn.BatchNorm2d(4, affine=False, device="meta"))
    swap_in_groupnorm(model)
    assert [p.device.type for p in model.parameters()] == ["meta", "meta"]


def settings():
    """Precisions, whether kernels repeat, and whether fused attention is allowed."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return [
        (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision),
        (torch.are_deterministic_algorithms_enabled(), cudnn.deterministic),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
    ]


REPEATABLE = [("ieee", "ieee"), (True, True), (False, False)]
FAST = [("ieee", "ieee"), (False, False), (True, True)]


@pytest.fixture
def hosts_settings():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield settings()
    torch.backends.cuda.matmul.fp32_precision = "none"


def test_on_cuda_kernels_are_exact_and_the_callers_settings_come_back(hosts_settings):
    with exact_kernels(CUDA):
        assert settings() == REPEATABLE
    with pytest.raises(KeyError), exact_kernels(CUDA, deterministic=False):
        assert settings() == FAST
        raise KeyError
    assert settings() == hosts_settings


@pytest.mark.parametrize("second_repeats", [True, False])
@pytest.mark.parametrize("first_repeats", [True, False])
def test_two_threads_do_not_undo_each_others_kernels(hosts_settings, first_repeats, second_repeats):
    first, second = exact_kernels(CUDA, first_repeats), exact_kernels(CUDA, second_repeats)
    with ThreadPoolExecutor(1) as other_thread:
        with first:
            other_thread.submit(second.__enter__).result()
            together = settings()
        alone = settings()
        other_thread.submit(second.__exit__, None, None, None).result()
    assert together == (REPEATABLE if first_repeats or second_repeats else FAST)
    assert alone == (REPEATABLE if second_repeats else FAST)
    assert settings() == hosts_settings


@pytest.fixture
def card(monkeypatch):
    """Have the driver report a card, and a PyTorch that was built for these architectures."""

    def card(capability, built_for):
        monkeypatch.delenv("CALITUNE_DEVICE")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built_for.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GTX 1080")

    return card


@pytest.mark.parametrize(
    ("capability", "built_for"),
    [((7, 5), "sm_75 sm_100"), ((12, 1), "sm_90a compute_120"), ((9, 0), "gfx90a gfx1100")],
)
def test_a_gpu_that_pytorch_supports_is_used(card, capability, built_for):
    card(capability, built_for)
    assert choose_device() == CUDA


def test_a_gpu_that_is_too_old_gives_the_cpu_and_the_reason(card, monkeypatch):
    card((6, 1), "sm_100 sm_75 compute_120")
    reason = r"GTX 1080 has compute capability 6\.1, and this build of PyTorch needs 7\.5"
    with pytest.warns(UserWarning, match=f"uses the CPU, because {reason}"):
        assert choose_device().type == "cpu"
    monkeypatch.setenv("CALITUNE_DEVICE", "cuda")
    with pytest.raises(CalituneError, match=reason):
        choose_device()


def test_a_gpu_that_is_too_new_gives_the_cpu(card):
    card((12, 0), "sm_75 sm_90")
    with pytest.warns(UserWarning, match="newer CUDA"):
        assert choose_device().type == "cpu"


def test_a_gpu_is_chosen_by_number_and_one_that_is_not_there_is_refused(card, monkeypatch):
    card((9, 0), "sm_90")
    monkeypatch.setenv("CALITUNE_DEVICE", "cuda:1")
    assert choose_device() == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(CalituneError, match=r"needs GPU 2.* has 2"):
        choose_device()
    monkeypatch.setenv("CALITUNE_DEVICE", "cuda:first")
    with pytest.raises(CalituneError, match="cuda:first"):
        choose_device()


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_gpus_without_nccl_talk_over_gloo(card, monkeypatch, has_nccl, expected):
    card((9, 0), "sm_90")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    distributed = Mock(**{"is_nccl_available.return_value": has_nccl})
    monkeypatch.setattr(processes, "distributed", distributed)
    with processes.joined():
        distributed.init_process_group.assert_called_once_with(expected)


def test_one_thread_at_a_time_uses_an_apple_gpu():
    with ThreadPoolExecutor(1) as other:
        with exact_kernels(torch.device("mps")):
            assert not other.submit(_apple_gpu.acquire, blocking=False).result()
        assert other.submit(_apple_gpu.acquire, blocking=False).result()
        other.submit(_apple_gpu.release)


def test_on_an_apple_gpu_weights_and_images_stay_contiguous(tiny, monkeypatch):
    mps = torch.device("mps")
    monkeypatch.setattr(classifier.Classifier, "device", mps)  # the tensors stay where they are
    assert all(p.is_contiguous() for p in tiny.place().parameters())
    assert tiny.normalised(torch.zeros(2, 32, 32, 3)).is_contiguous()


def test_several_processes_on_an_apple_gpu_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(processes, "choose_device", lambda: torch.device("mps"))
    with pytest.raises(CalituneError, match="CALITUNE_DEVICE=cpu"), processes.joined():
        pass
