"""The loss and gradient are those of the plain model, for every family and packing."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import plain, tiny
from trainer.kernels import head, layout, varlen
from trainer.kernels.cpu import tiling
from trainer.model.families import FAMILIES


@pytest.fixture(scope="module")
def pair(tiny_model):
    @functools.cache
    def build(name, *overrides):
        learner = plain.learner(tiny_model(name), *overrides)
        return learner, plain.Plain(tiny_model(name), plain.weights(learner))

    return build


def test_every_packed_family_is_tested():
    assert {model_type for model_type, _ in tiny.PACKED.values()} == set(FAMILIES)


@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("packing", ["tree", "flat", "none"])
@pytest.mark.parametrize("name", tiny.PACKED)
def test_packed_families(pair, name, packing, adapter):
    learner, reference = pair(name, f"packing={packing}", f"adapter={adapter}")
    assert learner.packer.mode == packing
    plain.assert_exact(learner, reference, plain.forest())


@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("name", tiny.PACKED)
def test_packed_families_on_the_gpus_layout(pair, name, adapter, monkeypatch):
    """Keys are gathered along each path, and the packer keeps those rows within a limit."""
    monkeypatch.setitem(layout.FORK_ROWS, "cpu", layout.FORK_ROWS["cuda"])
    learner, reference = pair(name, "kernels.attention=reference", "packing.tokens=96", f"adapter={adapter}")
    rollouts = [plain.datum([*range(100, 170), answer, answer], 70) for answer in range(12)]
    forests = [micro.forest for micro in learner.pack(rollouts).micro_batches]
    assert [len(forest.tokens) for forest in forests] == [76, 76]  # one would hold the tokens, but not their rows
    plain.assert_exact(learner, reference, plain.forest() + rollouts)


@pytest.mark.parametrize(
    ("name", "header", "budget", "nodes"),
    [
        ("qwen3_5", 3, 1024, 400),  # too little to repay the gathers
        ("qwen3_5", 3, 395, 391),  # but only so do they fit
        ("qwen3_5", 10, 1024, 370),
        ("llama", 3, 1024, 391),  # attention's gathers cost less
    ],
)
def test_on_the_gpus_layout_a_prefix_is_shared_where_that_pays(pair, name, header, budget, nodes):
    learner, reference = pair(name, "kernels.attention=reference", f"packing.tokens={budget}")
    data = [plain.datum([*range(header), *[20 + number] * (101 - header)]) for number in range(4)]
    assert [len(micro.forest.tokens) for micro in learner.pack(data).micro_batches] == [nodes]
    plain.assert_exact(learner, reference, data)


@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("name", tiny.UNPACKED)
def test_other_models_run_alone_through_their_own_forward(pair, name, adapter):
    learner, reference = pair(name, f"adapter={adapter}")
    assert learner.packer.mode == "none"
    if name == "llama_dynamic":  # Transformers remembers the longest sample so far, so each gets a new rotary module
        rotary = type(reference.model.model.rotary_emb)
        reference.model.model.register_forward_pre_hook(lambda lm, _: setattr(lm, "rotary_emb", rotary(lm.config)))
    plain.assert_exact(learner, reference, plain.forest())


def test_weights_that_lora_cannot_reach_are_named(pair):
    assert "mlp.experts.gate_up_proj" in pair("mixtral", "adapter=lora")[0].unreached
    assert "mixer.dt_proj.weight" in pair("mamba", "adapter=lora")[0].unreached
    assert pair("qwen3_5", "packing=tree", "adapter=lora")[0].unreached == []


@st.composite
def forests(draw):
    """Each sample grows from a prefix of an earlier one. Three token ids make chance forks common."""
    sequences = [[]]
    for _ in range(draw(st.integers(1, 7))):
        parent = draw(st.sampled_from(sequences))
        kept = parent[: len(parent) - draw(st.integers(0, len(parent)))]
        grown = draw(st.sampled_from([0, 1, 2, 7, 40]))
        size = max(grown, 2 - len(kept))
        sequences.append(kept + draw(st.lists(st.integers(3, 5), min_size=size, max_size=size)))
    return [plain.datum(sequence, draw(st.integers(1, len(sequence) - 1))) for sequence in sequences[1:]]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    data=forests(),
    budget=st.sampled_from([16, 64, 1024]),
    fork_rows=st.sampled_from([1, 20, 1000]),
    kernel=st.sampled_from(["cpu-tiles", "reference"]),
)
def test_random_forests(pair, name, data, budget, fork_rows, kernel):
    learner, reference = pair(name, "adapter=none", f"packing.tokens={budget}")
    learner.kernels = layout.Kernels(attention=kernel)
    with pytest.MonkeyPatch.context() as patch:  # small blocks, so that small forests span several
        patch.setitem(layout.FORK_ROWS, "cpu", fork_rows)
        patch.setitem(head.BLOCK_LOGITS, "cpu", (24, 100))
        patch.setattr(tiling, "BLOCK_PAIRS", 64 * 32)
        patch.setattr(varlen, "BLOCK", 16)
        plain.assert_exact(learner, reference, data)


@pytest.mark.parametrize("packing", ["tree", "flat"])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_packed_neighbour_does_not_leak(pair, name, packing):
    learner, _ = pair(name, f"packing={packing}", "adapter=lora")
    second = plain.datum(list(range(100, 130)))
    firsts = [plain.datum(list(range(start, start + 20))) for start in (10, 40)]
    before, after = (learner.forward([first, second]) for first in firsts)
    assert len(before.batch.micro_batches) == 1
    assert np.array_equal(before.batch.micro_batches[0].forest.tokens[19:], second.tokens)
    torch.testing.assert_close(before.logprobs[1], after.logprobs[1], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "options", [["parallel.recompute=1"], ["parallel.recompute=all", "parallel.offload_activations=on"]]
)
def test_recomputation_changes_nothing(pair, options):
    plain.assert_exact(*pair("qwen3_5", *options), plain.forest())


def test_compiled_blocks_that_keep_attention_do_not_run_it_again(pair, monkeypatch):
    learner, reference = pair("llama", "compile=on", "parallel.recompute=all", "kernels.attention=reference")
    calls, forward = [], varlen.Reference.forward
    monkeypatch.setattr(varlen.Reference, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    learner.apply(replace(learner.settings, keep_attention=True))
    plain.assert_exact(learner, reference, plain.forest())
    assert len(calls) == len(learner.engine.scorer.runner.blocks)


def test_a_recomputed_compiled_block_draws_the_same_dropout(tiny_model):
    """The loss is linear in a small step, along the gradient, only if the backward pass saw the same masks."""
    options = "compile=on", "parallel.recompute=all", "adapter.dropout=0.5", "adapter.targets=[v_proj,up_proj]"
    learner, data = plain.learner(tiny_model("llama"), *options), plain.forest()

    def loss():
        learner.random.seed(0)
        return learner.forward_backward(data).metrics["loss:sum"]

    before = loss()
    norm = learner.optim_step(1e-6)["grad_norm:mean"]
    assert before - loss() == pytest.approx(1e-6 * norm**2, rel=0.02)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_compiled_blocks_are_exact_and_compile_once(pair, name):
    torch.compiler.reset()
    learner, reference = pair(name, "compile=on", "parallel.recompute=1")
    plain.assert_exact(learner, reference, plain.forest())
    with torch.compiler.set_stance("fail_on_recompile"):
        plain.assert_exact(learner, reference, plain.forest(1)[1:3])
        plain.assert_exact(learner, reference, [plain.datum([1, 2])])
