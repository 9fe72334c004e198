"""Positions, large scores and unused rows."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import transformers

from tests import plain, tiny
from tests.data.helpers import chat, jsonl
from trainer.config import load_config
from trainer.data import load_corpus
from trainer.errors import UserError
from trainer.kernels import attention
from trainer.kernels.layout import Kernels, Layout
from trainer.learner.batch import Batch
from trainer.learner.losses import cross_entropy
from trainer.resources.model_config import position_limit

CPU = torch.device("cpu")
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
LONGROPE = DYNAMIC | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


@pytest.mark.parametrize(
    ("name", "rope"),
    [
        ("llama", DYNAMIC),
        ("llama", LONGROPE | {"original_max_position_embeddings": 16}),
        ("gemma3", {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}),
    ],
)
def test_length_dependent_rotary_scaling_treats_each_sample_as_a_fresh_model_does(name, rope, tmp_path):
    folder = tiny.save_model(name, tmp_path, max_position_embeddings=16, rope_parameters=rope)
    learner, fresh = plain.learner(folder, "adapter=none", "parallel.recompute=all"), plain.load(folder)
    for length in (60, 30, 17, 9, 25):
        data = [plain.datum(list(range(2, 2 + length)))]
        alone = plain.Plain(folder, plain.weights(learner), model=copy.deepcopy(fresh))
        plain.assert_exact(learner, alone, data)


def test_a_row_beyond_the_learned_positions_is_refused_before_training(tmp_path):
    folder = tiny.save_model("gpt2", tmp_path / "model", n_positions=64)
    (tmp_path / "rows.jsonl").write_text(jsonl([chat("Jar?", "Full."), chat("Jar?", "Full. " * 20)]))
    job = [f"model.path={folder}", f"data.path={tmp_path}/rows.jsonl", f"cache.dir={tmp_path}"]
    with pytest.raises(UserError, match=r"(?s)rows\.jsonl:2: .* only 64 positions.*data\.skip_bad_rows=true"):
        load_corpus(load_config(job))
    assert len(load_corpus(load_config([*job, "data.skip_bad_rows=true"])).train) == 1
    with pytest.raises(UserError, match=r"Datum 1 .* 64 positions"):
        plain.learner(folder).forward([plain.datum([3] * 65), plain.datum([3] * 66)])


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 32}),
        ("gptj", {"rotary_dim": 4}),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}),
        ("mpt", {"max_seq_len": 24}),
        ("bloom", {}),
        ("xglm", {"ffn_dim": 8}),
    ],
)
def test_the_position_limit_is_where_transformers_fails(kind, shape):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 9} | shape
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=24, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    limit = position_limit(model)
    model(torch.full((1, limit or 40), 3))
    if limit:
        with pytest.raises((IndexError, RuntimeError)):
            model(torch.full((1, limit + 1), 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("spread", "offset"), [(300, 0), (1e5, 0), (1, 400)])
def test_cpu_attention_follows_pytorch_on_huge_scores(spread, offset, dtype):
    torch.manual_seed(0)
    q, k, v, grad = torch.randn(4, 96, 2, 16)
    q, k = spread * q, spread * k
    q[..., 0], k[..., 0] = offset, offset
    inputs = [x.to(dtype).requires_grad_() for x in (q, k, v)]
    layout = Layout(torch.arange(-1, 95).numpy(), CPU, Kernels("cpu-tiles"))
    out = attention.attention(*inputs, layout.handle, 0.25, None)
    wide = (x.double().transpose(0, 1) for x in inputs)
    exact = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True).transpose(0, 1)
    got, expected = ((y, *torch.autograd.grad(y, inputs, grad.to(y.dtype))) for y in (out, exact))
    assert all(x.isfinite().all() for x in got)
    for at in (0, 3):  # a saturated softmax leaves the other gradients at about zero
        assert (got[at] - expected[at]).norm() < 0.02 * expected[at].norm()


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_nan_in_an_unused_embedding_reaches_neither_padding_nor_fillers(name, tiny_model, tmp_path):
    model = plain.load(tiny_model(name))
    model.get_input_embeddings().weight.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    learner, data = plain.learner(tmp_path), plain.forest()[-1:]
    idle = Batch(data, learner.packer, learner.vocabulary, rank=1, ranks=2)
    assert not any(len(micro.index) for micro in idle.micro_batches)
    learner.run(idle, cross_entropy, 1.0)
    plain.assert_exact(learner, plain.Plain(tmp_path, plain.weights(learner)), data)


WATCHED_IMPORT = """
import json, sys, torch, types
asked = []
sys.modules["kernels"] = kernels = types.ModuleType("kernels")
kernels.get_kernel = lambda *args, **_: asked.append(args)
from trainer.kernels import nf4
nf4.read_codes(lambda start, stop: torch.ones(stop - start), 0, 32)
print(json.dumps([asked, sys.modules["kernels"] is kernels]))
"""


def test_qlora_asks_the_hub_for_no_kernel():
    """bitsandbytes asks when it is first imported, and only on a CPU with bf16 instructions."""
    result = subprocess.run([sys.executable, "-c", WATCHED_IMPORT], capture_output=True, text=True)
    assert "Failed to load" not in result.stderr
    assert json.loads(result.stdout) == [[], True]
