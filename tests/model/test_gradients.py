"""The loss and gradient are those of the plain model, for every family and packing."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import plain, tiny
from trainer.kernels import head, layout, tiling, varlen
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
@pytest.mark.parametrize("name", tiny.UNPACKED)
def test_other_models_run_alone_through_their_own_forward(pair, name, adapter):
    learner, reference = pair(name, f"adapter={adapter}")
    assert learner.packer.mode == "none"
    # Dynamic rotary scaling remembers the longest sample so far, so both sides get the same order.
    for datum in plain.forest()[:3] if name == "llama_dynamic" else [None]:
        plain.assert_exact(learner, reference, [datum] if datum else plain.forest())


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


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_compiled_blocks_are_exact_and_compile_once(pair, name):
    torch.compiler.reset()
    learner, reference = pair(name, "compile=on", "parallel.recompute=1")
    plain.assert_exact(learner, reference, plain.forest())
    with torch.compiler.set_stance("fail_on_recompile"):
        plain.assert_exact(learner, reference, plain.forest(1)[1:3])
        plain.assert_exact(learner, reference, [plain.datum([1, 2])])
