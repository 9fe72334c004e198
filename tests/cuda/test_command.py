"""`torchrun launch/train.py +exp=qwen9b_cot`, unmodified and at full size, on stand-in H100s."""

import json
import pickle
from dataclasses import dataclass

import pytest
from safetensors import safe_open

from tests.cuda import sparse
from tests.launching import BIN, ENTRY, Launcher
from tests.nullgpu import Counts, environment
from tests.nullgpu.calls import PATIENCE_SECONDS
from tests.resume.kit import metrics, state, steps_saved

CHATS, HELD_OUT, BATCH = 142, 14, 64  # two steps
LAYERS, DELTA_LAYERS = 32, 24
MATMUL_WEIGHTS = 7.94e9  # in the blocks and the head
ADAPTER_WEIGHTS = 43_278_336


@dataclass
class Launch:
    output: str
    ranks: list[Counts]
    metrics: dict
    log: list[dict]


def launch(folder, ranks, *overrides):
    reports, run = folder / f"counts-{ranks}", folder / "run"
    reports.mkdir()
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    places = [f"model.path={folder}/model", f"data.path={folder}/chats.jsonl", f"cache.dir={folder}/cache"]
    env = environment(count=ranks) | {"NULLGPU_REPORTS": str(reports)}
    with Launcher(*torchrun, ENTRY, "+exp=qwen9b_cot", *places, f"run.dir={run}", *overrides, env=env) as job:
        assert job.process.wait(PATIENCE_SECONDS) == 0, job.output
    counts = [pickle.loads(path.read_bytes()) for path in sorted(reports.iterdir())]
    return Launch(job.output, counts, metrics(run), state(run)["log_history"])


@pytest.fixture(scope="module")
def folder(nullgpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen9b_cot")
    try:
        sparse.save_tokenizer(folder / "model")
    except OSError as error:
        pytest.skip(f"{sparse.TOKENIZER} cannot be downloaded: {error}")
    sparse.save_qwen3_5_9b(folder / "model")
    sparse.write_chats(folder / "chats.jsonl", CHATS)
    return folder


@pytest.fixture(scope="module")
def first(folder):
    return launch(folder, 1, "train.max_steps=1")


@pytest.fixture(scope="module")
def resumed(folder, first):
    return launch(folder, 2, "train.extend=true")


def steps_with(key, log):
    return [entry["step"] for entry in log if key in entry]


def test_the_defaults_are_the_fast_path(first):
    settings = first.metrics["settings"]
    assert (first.metrics["device_name"], first.metrics["engine"]) == ("NVIDIA H100 80GB HBM3", "ddp")
    assert first.metrics["kernels"] == {"attention": "torch-varlen", "delta": "fla-core"}
    assert (settings["compiled"], settings["recompute"], settings["packing"]) == (True, 0, "tree")


def test_the_kernels_that_the_log_names_are_the_ones_that_run(first):
    """The start-up check launches each of them a few times. Training does so in every layer."""
    (counts,) = first.ranks
    passes = -(-first.metrics["forward_tokens"] // first.metrics["settings"]["tokens"])
    assert counts.launches_of("gated_delta_rule_bwd_kernel_dhu") >= passes * DELTA_LAYERS
    assert counts.launches_of("causal_conv1d_bwd") >= passes * DELTA_LAYERS
    assert counts.launches_of("flash_bwd_dq_dk_dv") >= passes * (LAYERS - DELTA_LAYERS)
    assert counts.launches_of("triton_") >= passes * LAYERS * 10  # Inductor's
    assert counts.launches_of("::silu_kernel") < LAYERS  # the eager one
    assert counts.launches_of("FusedAdam") > 0


def test_every_token_is_multiplied_by_the_whole_model(first):
    """Forward and backward in training, and forward in two evaluations. The memory trial and the adapter add some."""
    (counts,) = first.ranks
    passes = 2 * first.metrics["forward_tokens"] + 2 * first.metrics["data"]["eval"]["tokens"]
    assert 0.99 < counts.matmul_flops / (2 * MATMUL_WEIGHTS * passes) < 1.6
    assert counts.fp8_flops == 0


def test_the_weights_are_uploaded_once_and_the_run_fits_the_card(first, folder):
    (counts,) = first.ranks
    weights = 2 * 8.95e9  # the text decoder; the vision tower stays on the disk
    assert counts.pinned_upload_bytes + counts.pageable_upload_bytes == pytest.approx(weights, rel=0.02)
    assert weights < first.metrics["peak_device_bytes"] < 0.95 * 81_090 * 2**20


def test_the_chats_are_rendered_with_their_reasoning(first):
    data = first.metrics["data"]
    assert (data["records"], data["eval"]["records"]) == (CHATS - HELD_OUT, HELD_OUT)
    assert data["turns"] == {"thinking_on": CHATS - HELD_OUT, "thinking_off": 0}
    assert data["longest"] > 3500


def test_the_run_resumes_on_two_cards(first, resumed, folder):
    assert (steps_with("loss", first.log), steps_with("eval_loss", first.log)) == ([1], [0, 1])
    assert (steps_with("loss", resumed.log), steps_with("eval_loss", resumed.log)) == ([1, 2], [0, 1, 2])
    assert "step 1/" not in resumed.output
    assert (resumed.metrics["world_size"], resumed.metrics["records_seen"]) == (2, 2 * BATCH)
    assert steps_saved(folder / "run") == [1, 2]


def test_each_rank_uses_its_own_card_and_gets_half_of_the_work(resumed):
    zero, one = resumed.ranks  # neither the launcher nor any worker has a context
    assert (zero.contexts, one.contexts) == ((0,), (1,))
    assert zero.collectives == one.collectives  # NCCL would hang otherwise
    assert zero.collectives["ncclAllReduce"] > 0
    assert zero.matmul_flops == pytest.approx(one.matmul_flops, rel=0.05)


def test_the_export_is_an_adapter_for_the_published_checkpoint(resumed, folder):
    final = folder / "run/final"
    with (
        safe_open(final / "adapter_model.safetensors", "pt") as adapter,
        safe_open(folder / "model/model.safetensors", "pt") as base,
    ):
        keys = adapter.keys()
        assert sum(adapter.get_tensor(key).numel() for key in keys) == ADAPTER_WEIGHTS
        adapted = {key.removeprefix("base_model.model.").partition(".lora_")[0] + ".weight" for key in keys}
        assert adapted <= set(base.keys())
    assert json.loads((final / "export.json").read_text())["step"] == 2
    assert "<think>" in (final / "chat_template.jinja").read_text()
    assert (folder / "run/snapshot-1/adapter_model.safetensors").exists()
