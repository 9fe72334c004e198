"""A hybrid model at its real widths on the cards other than the H100. Triton compiles fla's kernels for each."""

import functools

import numpy as np
import pytest

from tests.nullgpu import measure
from tests.nullgpu.calls import Cases
from tests.nullgpu.weightless import weightless_learner
from trainer.errors import UserError
from trainer.learner.batch import Datum

CARDS = ["a100", "rtx4090", "b200"]
LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SAMPLES, LENGTH = 4, 1024


def step(precision, cache):
    """The kernels' names and a step's counts, or the refusal."""
    overrides = [f"precision={precision}", "compile=off", f"data.max_length={LENGTH}", f"cache.dir={cache}"]
    try:
        learner = weightless_learner("qwen3.5-9b", overrides, **LAYERS)
    except UserError as refusal:
        return str(refusal)
    data = [Datum(np.full(LENGTH, number), np.arange(LENGTH)) for number in range(SAMPLES)]
    return learner.kernels_in_use, measure(lambda: (learner.forward_backward(data), learner.optim_step()))


@pytest.fixture(scope="module")
def on(nullgpu, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")  # a recorded memory trial would not run again
    return functools.cache(lambda card: Cases(step, ["bf16", "fp8"], cache, card=card))


@pytest.mark.parametrize("card", CARDS)
def test_a_step_runs_the_fast_kernels_and_never_waits_inside_a_pass(on, card):
    kernels, counts = on(card)["bf16"]
    assert kernels == {"attention": "torch-varlen", "delta": "fla-core"}
    assert counts.launches_of("flash_bwd_dq_dk_dv") == counts.launches_of("gated_delta_rule_bwd_kernel_dhu") == 1
    assert counts.matmul_flops == on(CARDS[0])["bf16"][1].matmul_flops
    assert (counts.syncs, counts.pageable_upload_bytes) == (3, 0)  # two for the results, one for the gradient's norm


@pytest.mark.parametrize("card", ["rtx4090", "b200"])
def test_fp8_runs_from_ada_on(on, card):
    (_, plain), (_, fp8) = on(card)["bf16"], on(card)["fp8"]
    # A DeltaNet layer's q, k, v, gate and output; attention's query with its gate, k, v and output; two MLPs.
    weights = 4096 * ((8192 + 4096 + 4096) + (8192 + 2 * 1024 + 4096) + 2 * 3 * 12288)
    assert fp8.fp8_flops == pytest.approx(2 * 2 * SAMPLES * LENGTH * weights, rel=0.01)
    assert (fp8.matmul_flops, plain.fp8_flops) == (plain.matmul_flops, 0)


def test_fp8_is_refused_on_an_a100(on):
    refusal = on("a100")["fp8"]
    assert "A100" in refusal
    assert "precision=bf16" in refusal
