"""Counts what predicts GPU speed, with no GPU: Qwen3.5-9B LoRA, against a plain Transformers + PEFT loop.

python -m bench.counts

FLOPs are those of the matrix products outside the mixers, at full size on meta tensors. Operator calls, host
reads and recompilations are counted in real CPU steps of a model with the same 32 layers but narrow ones. A
mixer counts as one call in each direction for both, as each would hand it to a kernel library.
"""

from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import peft
import torch
import torch._inductor.config
import transformers
from torch import Tensor
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.qwen3_5 import modeling_qwen3_5

from bench.shapes import RandomWeights, shape_config
from trainer.batch import Datum
from trainer.config import load_config
from trainer.kernels.head import BLOCK_LOGITS
from trainer.kernels.layout import Kernels
from trainer.learner import Learner
from trainer.model.build import adapt
from trainer.model.scorer import DeviceForest
from trainer.model.skeleton import build_skeleton
from trainer.packing import Example, build_forest

TOKENS = 4096
NARROW = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 512, "head_dim": 32}
NARROW |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
NO_KERNEL: tuple[str, ...] = (
    "view",
    "reshape",
    "transpose",
    "squeeze",
    "slice",
    "select",
    "expand",
    "detach",
    "empty",
    "split",
)
NO_KERNEL += ("permute", "as_strided", "chunk", "narrow", "flatten", "reinterpret", "alias", "numpy_T", "resolve_")
Step = Callable[[np.ndarray], None]


def stand_in_mixers() -> Any:
    """One cheap call for each of Transformers' mixers, with a gradient for every input."""

    class Mixer(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, shaped: Tensor, *others: Tensor) -> Tensor:
            ctx.others = [(x.shape, x.dtype) for x in others]
            return shaped.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            return grad.clone(), *(grad.new_empty(shape, dtype=dtype) for shape, dtype in ctx.others)

    transformers.AttentionInterface.register(
        "stand_in", lambda _, q, k, v, *a, **o: (Mixer.apply(q.transpose(1, 2), k, v), None)
    )
    return patch.multiple(
        modeling_qwen3_5,
        torch_chunk_gated_delta_rule=lambda q, k, v, g, beta, **_: (Mixer.apply(v, q, k, g, beta), None),
        causal_conv1d_fn=lambda x, *_, **__: x,
    )


def plain_model(config: Any, recompute: bool = False) -> Any:
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="stand_in")
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()


def summed_flops(lefts: list[torch.Size], rights: list[torch.Size], *_: Any, **__: Any) -> int:
    return sum(2 * left.numel() * right[1] for left, right in zip(lefts, rights, strict=True))


def flops_per_token(trained: float) -> Iterator[tuple[str, float]]:
    meta, first = torch.device("meta"), TOKENS - round(trained * TOKENS)
    scorer = adapt(build_skeleton(shape_config("qwen3.5-9b"), torch.bfloat16), load_config()).to(meta)
    tokens = np.arange(TOKENS, dtype=np.int32)
    forest = build_forest([Example(tokens, np.arange(first, TOKENS), np.arange(first, TOKENS))], share=True)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.espalier.sum_of_products: summed_flops}) as counter:
        scorer(DeviceForest(forest, meta, Kernels())).sum().backward()
    yield "Espalier", counter.get_total_flops() / TOKENS
    for name, recompute in [("plain", False), ("plain, recomputing", True)]:
        with meta:
            model, ids = plain_model(shape_config("qwen3.5-9b"), recompute), torch.arange(TOKENS)[None]
        with FlopCounterMode(display=False) as counter:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        yield name, counter.get_total_flops() / TOKENS


def espalier_step(compiled: str) -> Step:
    config = load_config(["model.path=random", f"compile={compiled}"])
    scorer = adapt(build_skeleton(shape_config("qwen3.5-9b", **NARROW), torch.bfloat16), config)
    learner = Learner(config, model=(scorer, RandomWeights(torch.device("cpu"))))

    def step(tokens: np.ndarray) -> None:
        learner.forward_backward([Datum(tokens[:-1], tokens[1:])])
        learner.optim_step()

    return step


def plain_step() -> Step:
    model = plain_model(shape_config("qwen3.5-9b", **NARROW))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)

    def step(tokens: np.ndarray) -> None:
        ids = torch.from_numpy(tokens)[None]
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step


def launches(event: Any) -> int:
    """Calls that would start a kernel: the innermost operators that compute, or a mixer or fused call whole."""
    name = event.name
    if (
        name.startswith(
            (
                "espalier::attention",
                "espalier::gated_delta",
                "aten::_foreach",
                "aten::_fused",
                "aten::mm",
                "aten::addmm",
            )
        )
        or "cpp_fused" in name
    ):
        return 1
    inner = sum(map(launches, event.cpu_children))
    if (
        inner
        or not name.startswith("aten::")
        or name in ("aten::t", "aten::to", "aten::item", "aten::_local_scalar_dense")
    ):
        return inner
    return int("index_select" in name or not any(word in name for word in NO_KERNEL))


def host_reads(step: Step, tokens: np.ndarray) -> int:
    """Calls of `item` and `cpu`, each of which waits for a GPU."""
    reads = []

    def counted(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def call(tensor: Tensor) -> Any:
            reads.append(method)
            return method(tensor)

        return call

    with patch.multiple(Tensor, item=counted(Tensor.item), cpu=counted(Tensor.cpu)):
        step(tokens)
    return len(reads)


def main() -> None:
    torch._inductor.config.cpp.enable_kernel_profile = True
    as_on_a_gpu = patch("trainer.kernels.widening.has_bf16_products", lambda: True)
    with stand_in_mixers(), as_on_a_gpu, patch.dict(BLOCK_LOGITS, meta=BLOCK_LOGITS["cuda"]):
        for trained in (1.0, 0.5):
            for name, flops in flops_per_token(trained):
                print(f"{name:<20} {trained:.0%} targets: {flops / 1e9:.1f} GFLOP a token")
        rng = np.random.default_rng(0)
        for name, step in [
            ("Espalier", espalier_step("on")),
            ("Espalier, eager", espalier_step("off")),
            ("plain", plain_step()),
        ]:
            step(rng.integers(512, size=100))
            graphs = counters["stats"]["unique_graphs"]
            for length in (37, 64, 211, 150):
                step(rng.integers(512, size=length))
            with torch.profiler.profile() as profile:
                step(rng.integers(512, size=128))
            calls = sum(launches(event) for event in profile.events() if event.cpu_parent is None)
            again = counters["stats"]["unique_graphs"] - graphs
            print(
                f"{name:<20} {calls:,} operator calls a micro-batch and update ({calls / TOKENS:.2f} a token), "
                f"{host_reads(step, rng.integers(512, size=90))} host reads, {again} recompilations over 5 new lengths"
            )


if __name__ == "__main__":
    main()
