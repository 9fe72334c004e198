"""The work in a step, at full size and with default settings. docs/performance.md has the figures."""

import functools

import pytest

from bench.counts import ROWS
from tests.nullgpu.calls import call


@pytest.fixture(scope="module")
def row(nullgpu):
    return functools.cache(lambda name: call(ROWS[name]))


def test_the_shipped_experiment_takes_one_compiled_micro_batch(row):
    figures = row("qwen9b_cot")
    assert (figures["micro-batches"], figures["compilations"]) == (1, 0)
    assert figures["launches"] <= 4500
    assert figures["syncs"] <= 3


def test_a_shared_chat_header_costs_deltanet_no_gathers(row):
    assert 30 < row("qwen9b_cot")["DeltaNet's copies, kB a token"] < 80


def test_a_requeue_repeats_no_trial(row):
    assert row("qwen9b_cot")["start-up TFLOP"] > 100
    assert row("qwen9b_cot")["requeue TFLOP"] < 0.1  # the kernels' check remains


def test_fp8_covers_the_blocks_and_its_casts_move_little(row):
    bf16, fp8 = row("qwen9b_cot"), row("qwen9b_cot_fp8")
    assert fp8["matmul TFLOP"] == bf16["matmul TFLOP"]
    assert fp8["of which in FP8"] > 0.85 * fp8["matmul TFLOP"]  # all but the head and the adapters
    assert 0 < fp8["compiled kernels' GB"] - bf16["compiled kernels' GB"] < 150
    assert fp8["peak GiB"] < bf16["peak GiB"] - 5


def test_recomputation_spares_each_blocks_last_matmul(row):
    assert 33 < row("llama8b_recomputed")["recomputed, %"] <= 35


def test_typical_micro_batches_do_not_pay_for_the_longest_sample(row):
    assert row("llama70b_lora")["recomputed, %"] <= 30
    assert row("llama70b_lora")["peak GiB"] < 73
