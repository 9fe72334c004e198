"""A 16-bit export keeps an update that is far smaller than the gaps between its numbers."""

import functools

import pytest
import torch

from tests import plain, published, tiny
from tests.export import kit
from trainer.checkpoint.state import save_state
from trainer.checkpoint.store import Checkpoint
from trainer.errors import UserError
from trainer.export import model as export_model
from trainer.export import rounding
from trainer.export.write import export

DTYPES = [torch.bfloat16, torch.float16]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
ROWS = f"adapter.token_ids=[{','.join(map(str, range(tiny.VOCAB)))}]"
NO_LORA = "adapter.targets=[layers.0.self_attn.k_proj]"  # or next to none


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return functools.cache(lambda dtype: tiny.save_model("llama", tmp_path_factory.mktemp("wide"), dtype, **WIDE))


def nudged(base, path, lr, *overrides):
    """One small AdamW step from the base itself. Returns the checkpoint, and the log-probabilities around the step."""
    learner = plain.learner(base, "optim=adamw", "adapter.rank=16", "adapter.alpha=32", *overrides)
    for name, piece in learner.engine.masters().items():
        if name.endswith("lora_B"):
            piece.values.zero_()
    learner.engine.refresh()
    before = learner.forward_backward(kit.DATA).flat
    learner.optim_step(lr)
    save_state(learner, path)
    return Checkpoint(path), before, learner.forward(kit.DATA).flat


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("overrides", [(), ("adapter=none",), (NO_LORA, ROWS)], ids=["lora", "full", "rows"])
def test_a_whole_model_keeps_the_gain(wide, tmp_path, dtype, overrides):
    lr = torch.finfo(dtype).eps / 400  # a tenth of the usual gap
    checkpoint, before, after = nudged(wide(dtype), tmp_path / "state", lr, *overrides)
    export(checkpoint, tmp_path / "out", merge=True)
    assert {x.dtype for x in published.tensors(tmp_path / "out").values()} == {dtype}
    gain = (kit.logprobs(kit.load(tmp_path / "out")) - before).sum()
    assert gain / (after - before).sum() == pytest.approx(1, abs=0.05)


def test_an_adapters_whole_matrices_keep_the_gain(wide, tmp_path):
    overrides = NO_LORA, "adapter.embeddings=all"
    checkpoint, before, after = nudged(wide(torch.bfloat16), tmp_path / "state", 2e-5, *overrides)
    export(checkpoint, tmp_path / "out")
    gain = (kit.logprobs(kit.load_adapter(tmp_path / "out")) - before).sum()
    assert gain / (after - before).sum() == pytest.approx(1, abs=0.05)


def test_weights_that_were_trained_in_the_bases_type_are_those_that_the_run_evaluated(wide, tmp_path):
    overrides = "adapter=none", "precision=bf16"
    checkpoint, before, after = nudged(wide(torch.bfloat16), tmp_path / "state", 2e-5, *overrides)
    export(checkpoint, tmp_path / "out")
    assert torch.equal(plain.learner(tmp_path / "out", *overrides).forward(kit.DATA).flat, after)
    assert not torch.equal(before, after)


@pytest.mark.parametrize("option", ["adapter.token_ids=[200,0,1]", "adapter=none"])
def test_the_bytes_depend_on_neither_pieces_nor_threads(trained, tmp_path, monkeypatch, option):
    checkpoint, threads = trained("published_qwen_bf16", option).checkpoint, torch.get_num_threads()
    export(checkpoint, tmp_path / "one", merge=True)
    monkeypatch.setattr(export_model, "PIECE", 700)
    monkeypatch.setattr(export_model, "STORED_PIECE", 1501)
    monkeypatch.setattr(rounding, "PIECE", 1111)
    torch.set_num_threads(threads + 1)
    try:
        export(checkpoint, tmp_path / "two", merge=True)
    finally:
        torch.set_num_threads(threads)
    one, two = ([f.read_bytes() for f in sorted(tmp_path.glob(f"{out}/*.safetensors"))] for out in ("one", "two"))
    assert one and one == two


def test_the_factors_matmul_is_exact_in_any_order():
    torch.manual_seed(0)
    left, right = torch.randn(9, 256) * torch.logspace(-9, 0, 256), torch.randn(256, 7)
    a, b = rounding.exact_factors(left, right)
    assert torch.equal(a @ b, sum(a[:, [i]] * b[i] for i in reversed(range(256))))
    torch.testing.assert_close(a @ b, left.double() @ right.double(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_number_of_the_type_stays_and_the_others_are_right_on_average(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    every = every[every.isfinite()]
    rounded = rounding.round_stochastically(every.float(), dtype, 1, 0)
    assert torch.equal(rounded.view(torch.int16), every.view(torch.int16))
    limits = torch.finfo(dtype)
    for low, gap in [(1, limits.eps), (-2, limits.eps), (0, limits.tiny * limits.eps)]:
        rounded = rounding.round_stochastically(torch.full([100_000], low + gap / 8), dtype, 1, 5).double()
        assert rounded.unique().tolist() == [low, low + gap]
        assert (rounded.mean() - low) / gap == pytest.approx(1 / 8, abs=0.004)


def test_a_weight_that_fp16_cannot_hold_is_refused(base, tmp_path):
    checkpoint, _, _ = nudged(base("llama_fp16"), tmp_path / "state", 1e5, "adapter=none")
    with pytest.raises(UserError, match=r"float16 cannot hold"):
        export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()
