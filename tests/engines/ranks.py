"""The checks of test_engines.py, as each rank runs them. One launch serves them all."""

import itertools
import json
import math
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from tests import plain
from trainer.distributed.job import Job


def uneven_rows():
    rng = np.random.default_rng(1)
    return [plain.datum(rng.integers(0, 256, 10 + targets), 10) for targets in (1, 3, 20, 60)]


def exact(model, *overrides):
    """Trees and uneven rows over several micro-batches, then fewer rows than ranks, then a forward pass alone."""

    def check(models, world):
        learner = plain.learner(models / model, "packing.tokens=72", *overrides, world=world)
        weights = plain.weights(learner)
        dequantized = plain.dequantized(models / model) if "adapter=qlora" in overrides else None
        reference = plain.Plain(models / model, weights, model=dequantized, token_ids=learner.config.adapter.token_ids)
        if "adapter=none" in overrides:
            stored = plain.load(models / model).state_dict()
            assert all(torch.equal(weight, stored[name]) for name, weight in weights.items())
        plain.assert_exact(learner, reference, plain.forest() + uneven_rows())
        (row,) = one = uneven_rows()[2:3]
        scored = reference.logprobs(one)[0] * torch.from_numpy(row.weights)
        torch.testing.assert_close(learner.forward(one).logprobs[0], scored, atol=1e-4, rtol=0)
        plain.assert_exact(learner, reference, one)

    return check


def adamw_steps(*overrides):
    """Three clipped AdamW steps with weight decay, two calls each, around a step that is not finite."""

    def check(models, world):
        options = ["adapter=none", "optim=adamw", "optim.weight_decay=0.1", "optim.max_grad_norm=0.5", "optim.eps=1e-5"]
        learner = plain.learner(models / "llama", "packing.tokens=72", *options, *overrides, world=world)
        start = plain.weights(learner)
        reference = plain.Plain(models / "llama", start)
        parameters = list(reference.parameters.values())
        groups = [{"params": [p for p in parameters if (p.ndim > 1) == d], "weight_decay": 0.1 * d} for d in (1, 0)]
        optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-5)
        for seed in range(3):
            data = plain.forest(seed)
            learner.forward_backward(data[:3])
            learner.forward_backward(data[3:])
            norm = learner.optim_step(1e-2)["grad_norm:mean"]
            plain.cross_entropy(data, reference.logprobs(data)).backward()
            assert math.isclose(norm, torch.nn.utils.clip_grad_norm_(parameters, 0.5), rel_tol=1e-4)
            optimizer.step()
            optimizer.zero_grad()
            if seed == 0:  # only one rank sees the bad row
                learner.forward_backward([data[0], replace(data[7], weights=data[7].weights * np.inf)])
                assert learner.optim_step(1e-2)["update_successful:mean"] == 0
        moved = {name: weight - start[name] for name, weight in plain.weights(learner).items()}
        assert plain.error(moved, {name: p.detach() - start[name] for name, p in reference.parameters.items()}) < 2e-3

    return check


def small_contributions(*overrides):
    """In bf16: one heavy micro-batch on each rank, then 63 that are each 1/512 of it. bf16 sums would drop them."""

    def check(models, world):
        options = ["precision=bf16", "packing=none", "adapter.targets=[down_proj]"]
        learner = plain.learner(models / "llama", *options, *overrides, world=world)
        heavy = plain.datum([5, 6, 7, 8])
        light = replace(heavy, weights=heavy.weights / 512)
        learner.forward_backward([heavy] * world.size)
        alone = plain.gradient(learner)
        output = learner.forward_backward([heavy] * world.size + [light] * 63 * world.size)
        assert len(output.batch.micro_batches) == 64
        assert plain.error(plain.gradient(learner), {name: x * (1 + 63 / 512) for name, x in alone.items()}) < 5e-3

    return check


def bf16_masters(*overrides):
    """Masters start unrounded, take updates far below bf16's resolution, and reach the compute weights."""

    def check(models, world):
        options = ["precision=bf16", "adapter=none", "optim=adamw"]
        learner = plain.learner(models / "llama", *options, *overrides, world=world)
        start, data = plain.weights(learner), [plain.datum([5, 6, 7, 8])]
        assert torch.equal(start["lm_head.weight"], plain.load(models / "llama").lm_head.weight)
        losses = []
        for _ in range(10):
            losses.append(learner.forward_backward(data).metrics["loss:sum"])
            learner.optim_step(1e-4)
        moved = (plain.weights(learner)["model.norm.weight"] - start["model.norm.weight"]).abs().median()
        assert 0.9e-3 < moved < 1.1e-3
        assert losses[-1] < losses[0] - 0.5

    return check


def fp8_as_replicated(*overrides):
    """Scales belong to a token or a weight's row, so sharding changes none. Ranks recompute different blocks."""

    def check(models, world):
        def gradient(*more):
            learner = plain.learner(models / "llama", "precision=fp8", "packing.tokens=72", *more, world=world)
            learner.recomputed = lambda tokens: (world.rank + tokens) % 3 if more else 0
            learner.forward_backward(plain.forest())
            return plain.gradient(learner)

        assert plain.error(gradient(*overrides), gradient()) < 1e-4

    return check


def compiling_mid_step(*overrides):
    """In bf16, a later micro-batch needs a new graph while the earlier ones' fp32 gradients wait."""

    def check(models, world):
        def gradient(compile):
            options = "precision=bf16", "packing=none", f"compile={compile}", *overrides
            learner, counts = plain.learner(models / "llama", *options, world=world), itertools.cycle([2, 0])
            learner.recomputed = lambda tokens: next(counts)
            learner.forward_backward(plain.forest())
            return plain.gradient(learner)

        torch.compiler.reset()
        real = torch.compile  # that backend is quick, and computes as eager code does
        with patch("torch.compile", lambda function, options, **rest: real(function, backend="aot_eager", **rest)):
            assert plain.error(gradient("on"), gradient("off")) < 5e-3
        torch.compiler.reset()

    return check


def published(*overrides):
    def check(models, world):
        learner = plain.learner(models / "published", "adapter=none", *overrides, world=world)
        assert not any("visual" in name or "mtp" in name for name, _ in learner.engine.scorer.named_parameters())
        whole = transformers.AutoModelForImageTextToText.from_pretrained(models / "published", dtype=torch.float32)
        data = plain.forest()
        expected = plain.cross_entropy(data, plain.logprobs(whole, data)).item()
        assert math.isclose(learner.forward(data).metrics["loss:sum"], expected, rel_tol=1e-5)

    return check


def losses(*overrides):
    def check(models, world):
        learner = plain.learner(models / "llama", "packing.tokens=72", *overrides, world=world)
        plain.assert_losses_exact(learner, plain.Plain(models / "llama", plain.weights(learner)))

    return check


def timeouts(*overrides):
    def check(models, world):
        groups = torch.distributed.distributed_c10d._world.pg_map
        before = set(groups)
        learner = plain.learner(models / "llama", "parallel.timeout_minutes=7", *overrides, world=world)
        used = set(groups) - before
        if learner.engine.name.startswith("zero"):
            used.add(learner.engine._zero.dp_process_group)  # an earlier engine may have made it
        assert used
        assert {group._get_backend(world.device).options._timeout.total_seconds() for group in used} == {420}

    return check


ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
OFFLOADS = [("ddp", "optimizer"), ("fsdp", "all"), *[(engine, "optimizer") for engine in ENGINES[1:]], ("zero3", "all")]
TWO_RANKS = {}
for engine in ENGINES:
    on = f"parallel={engine}"
    TWO_RANKS |= {
        f"{engine} lora": exact("qwen3_5", on),
        f"{engine} full": exact("qwen3_5", on, "adapter=none"),
        f"{engine} tied, recomputed": exact("gemma3", on, "adapter=none", "parallel.recompute=all"),
        f"{engine} adamw": adamw_steps(on),
        f"{engine} small contributions": small_contributions(on),
        f"{engine} bf16 masters": bf16_masters(on),
        f"{engine} published checkpoint": published(on),
    }
for engine, offload in OFFLOADS:
    on = f"parallel={engine}", f"parallel.offload={offload}"
    TWO_RANKS |= {
        f"{engine} offload {offload}, lora": exact("qwen3_5", *on),
        f"{engine} offload {offload}, adamw": adamw_steps(*on),
        f"{engine} offload {offload}, small contributions": small_contributions(*on),
    }
for engine in ["fsdp", "zero3"]:
    on = f"parallel={engine}"
    TWO_RANKS |= {
        f"{engine} experts": exact("mixtral", on, "adapter=none"),
        f"{engine} gpt2": exact("gpt2", on),
        f"{engine} offloaded activations": exact(
            "qwen3_5", on, "parallel.recompute=all", "parallel.offload_activations=on"
        ),
        f"{engine} token rows": exact("llama", on, "adapter.token_ids=[1,7,200]"),
        f"{engine} tied token rows": exact("gemma3", on, "adapter.token_ids=[1]"),
        f"{engine} embeddings": exact("llama_tied", on, "adapter.embeddings=all"),
        f"{engine} compiled": exact("llama", on, "compile=on"),
        f"{engine} compiled, recomputed": exact(
            "llama", on, "compile=on", "parallel.recompute=1", "parallel.offload_activations=on"
        ),
        f"{engine} fp8": fp8_as_replicated(on),
        f"{engine} losses": losses(on),
    }
TWO_RANKS |= {
    f"{engine} qlora": exact("qwen3_5", f"parallel={engine}", "adapter=qlora") for engine in ["fsdp", "zero2"]
}
TWO_RANKS["fsdp compiling mid-step"] = compiling_mid_step("parallel=fsdp")
TWO_RANKS |= {f"{engine} timeouts": timeouts(f"parallel={engine}") for engine in ["zero1", "zero3"]}
FOUR_RANKS = {
    "hsdp timeouts": timeouts("parallel=hsdp", "parallel.shard_size=2"),
    "hsdp lora": exact("qwen3_5", "parallel=hsdp", "parallel.shard_size=2"),
    "hsdp full": exact("qwen3_5", "parallel=hsdp", "parallel.shard_size=2", "adapter=none"),
    "hsdp adamw": adamw_steps("parallel=hsdp", "parallel.shard_size=2"),
    "fsdp empty shards": exact("qwen3_5", "parallel=fsdp"),
    "zero3 empty shards": exact("qwen3_5", "parallel=zero3", "adapter.token_ids=[3]"),
}
CHECKS = {2: TWO_RANKS, 4: FOUR_RANKS}

if __name__ == "__main__":
    models, results, *only = map(Path, sys.argv[1:])
    world = Job(timeout_minutes=1).connect()
    outcomes = {}
    for name, check in CHECKS[world.size].items():
        if only and not any(str(part) in name for part in only):
            continue
        try:
            check(models, world)
            outcome = None
        except Exception:
            outcome = traceback.format_exc()
        outcomes[name] = "\n".join(filter(None, world.gather(outcome)))
        if world.rank == 0:
            results.write_text(json.dumps(outcomes))
