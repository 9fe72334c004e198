"""`pytest -m gpu`: needs one CUDA device. With no network, FlashAttention-3 is tested only if it was fetched."""

import numpy as np
import pytest
import torch

from tests import plain, tiny
from tests.engines import ranks
from trainer.config import Config
from trainer.distributed.job import Job
from trainer.errors import UserError
from trainer.kernels import check, choose
from trainer.kernels.layout import Kernels
from trainer.kernels.varlen import Flash3
from trainer.resources import hub

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

CUDA = torch.device("cuda")
REAL_HEADS = {"hidden_size": 256, "head_dim": 128, "initializer_range": 0.05}
REAL_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}


@pytest.fixture(scope="module")
def world():
    return Job(timeout_minutes=2).connect()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("llama", "qwen3_5", "gemma3"):
        tiny.save_model(name, folder / name)
        tiny.save_model(name, folder / f"wide_{name}", **REAL_HEADS | (REAL_DELTA if name == "qwen3_5" else {}))
    return folder


@pytest.mark.parametrize("name", choose.PREFERENCE["attention"])
@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("heads", [(32, 8, 128), (16, 4, 256), (9, 3, 64)])
def test_attention_kernels(name, windowed, heads):
    shape = check.AttentionShape(*heads, windowed)
    if name not in choose.suited_attention(torch.cuda.get_device_capability(), shape):
        pytest.skip("not written for this card and these heads")
    if name != "torch-varlen" and not hub.has_flash_extra():
        pytest.skip("needs the flash extra")
    if name == "flash-attn-3":
        try:
            Flash3.load(hub.kernel_folder(hub.kernel_repo(Config())))
        except UserError as error:
            pytest.skip(str(error))
    assert check.kernel_error(Kernels(attention=name), shape, CUDA, torch.bfloat16) < 0.015


def test_the_delta_kernel():
    shape = check.DeltaShape(heads=32, dim=128, key_heads=16, key_dim=128, width=4)
    check.autotune(Kernels(delta="fla-core"), shape, CUDA, torch.bfloat16)
    assert check.kernel_error(Kernels(delta="fla-core"), shape, CUDA, torch.bfloat16) < check.TOLERANCE


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("llama", ["compile=on"], 0.05),
        ("qwen3_5", ["compile=on", "parallel.recompute=1", "parallel.offload_activations=on"], 0.08),
        ("gemma3", ["compile=off", "adapter=none"], 0.05),
        ("llama", ["compile=on", "parallel=fsdp", "adapter=none"], 0.05),
        ("llama", ["compile=on", "parallel=zero3"], 0.05),
        ("llama", ["compile=on", "precision=fp8"], 0.4),
    ],
)
def test_a_tree_on_the_fast_kernels_against_separate_fp32_runs(models, world, name, options, tolerance):
    if "precision=fp8" in options and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no FP8 on this card")
    folder = models / f"wide_{name}"
    learner = plain.learner(folder, "precision=bf16", *options, world=world)
    assert learner.kernels.attention != "reference"
    assert (learner.kernels.delta == "fla-core") == (name == "qwen3_5")
    rng = np.random.default_rng(0)
    prompt = rng.integers(0, 256, 600).tolist()
    data = plain.forest() + [plain.datum(prompt + rng.integers(0, 256, 70).tolist(), 600) for _ in range(9)]
    plain.assert_exact(learner, plain.Plain(folder, plain.weights(learner)), data, tolerance)


@pytest.mark.parametrize("engine", ranks.ENGINES)
def test_every_engine_on_one_rank(models, world, engine):
    on = f"parallel={engine}", "compile=off"
    ranks.exact("qwen3_5", *on)(models, world)
    ranks.exact("gemma3", *on, "adapter=none")(models, world)
    ranks.adamw_steps(*on)(models, world)
    ranks.small_contributions(*on)(models, world)


@pytest.mark.parametrize(("engine", "offload"), ranks.OFFLOADS)
def test_offload(models, world, engine, offload):
    ranks.adamw_steps(f"parallel={engine}", f"parallel.offload={offload}", "compile=off")(models, world)


def test_qlora(models, world):
    ranks.exact("llama", "parallel=fsdp", "adapter=qlora", "compile=on")(models, world)


def test_8_bit_adamw_moves_weights_as_adamw_does(models, world):
    ranks.bf16_masters("optim=adamw8bit", "compile=off")(models, world)


def test_no_token_count_compiles_again(models, world):
    options = "precision=bf16", "adapter=none", "compile=on", "packing.tokens=32768"
    learner, rng = plain.learner(models / "wide_llama", *options, world=world), np.random.default_rng(0)
    learner.forward_backward([plain.datum(rng.integers(0, 256, 300))])
    with torch.compiler.set_stance("fail_on_recompile"):
        for samples in (1, 5, 30):
            learner.forward_backward([plain.datum(rng.integers(0, 256, 1001)) for _ in range(samples)])
    assert learner.optim_step()["update_successful:mean"]
