"""A model as the planner sees it: the weights of each part, and the activations of one block of each kind."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engines.pieces import move_buffers
from trainer.kernels.head import exponentials
from trainer.model.flops import training_flops
from trainer.model.scorer import Scorer
from trainer.planner.fusion import trace_compiled
from trainer.planner.trace import TOKENS, Moment, Size, Trace, trace


@dataclass(frozen=True)
class Weights:
    frozen: int = 0  # bytes
    trained: int = 0  # elements

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> Weights:
        each = list(parameters)
        return cls(sum(p.nbytes for p in each if not p.requires_grad), sum(p.numel() for p in each if p.requires_grad))


@dataclass(frozen=True)
class Activations:
    blocks: list[Trace]
    last: Trace  # the final norm, which is never compiled; of an unpacked model, the head too
    bytes_per_logit: float = 0.0


class Anatomy:
    """Reads a scorer that is still on the meta device, and leaves it as it was."""

    def __init__(self, scorer: Scorer, dtype: torch.dtype) -> None:
        lm, blocks = scorer.lm, scorer.runner.blocks
        embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()
        self.config, self.packs, self.itemsize = lm.config, scorer.packs, dtype.itemsize
        self.flops = training_flops(scorer)
        self.vocabulary, self.width = head.weight.shape
        self.trains_head, self.trains_embedding = head.weight.requires_grad, embedding.weight.requires_grad
        self.largest_trained = max(p.numel() for p in lm.parameters() if p.requires_grad)

        units = scorer.shard_units()
        self.total = Weights.of(lm.parameters())
        self.root = Weights.of(set(lm.parameters()) - {p for unit in units for p in unit.parameters()})
        self.blocks = [Weights.of(block.parameters()) for block in blocks]
        self.embedding, self.head = (Weights.of(m.parameters() if m in units else ()) for m in (embedding, head))

        self.mixers = scorer.mixers
        self.window = getattr(lm.config, "sliding_window", None)
        if not self.packs:
            # Logits with a soft cap, their log-softmax and the gradients of both.
            logits = Size(token=self.vocabulary * (16 + 4 * self.itemsize) + 16 * self.width)
            rest = Size() if blocks else _rough(lm, lm.config, self.itemsize).moments[0].live
            last = Trace((Moment(Size.total([logits, rest])),))
            self.eager = self.compiled = Activations([_rough(each, lm.config, self.itemsize) for each in blocks], last)
        else:
            self.eager, self.compiled = (self._measure(lm, blocks, dtype, each) for each in (trace, trace_compiled))

    def _measure(
        self, lm: Any, blocks: list[nn.Module], dtype: torch.dtype, tracer: Callable[..., Trace]
    ) -> Activations:
        def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device="meta")

        angles = empty(1, TOKENS, 2 * len(next(lm.model.rotary_emb.buffers())))
        inputs = {"position_embeddings": (angles, angles), "forest": empty(dtype=torch.int64)}

        def measure(module: nn.Module, tracer: Callable[..., Trace], **inputs: Any) -> Trace:
            # A block's `forward` attribute is the runner's, which would bring every other block along.
            twin = copy.deepcopy(module, {id(vars(module).get("forward")): None, id(lm.config): lm.config}).train()
            move_buffers(twin, torch.device("meta"))
            hidden = empty(1, TOKENS, self.width).requires_grad_()
            return tracer(lambda x: type(twin).forward(twin, x, **inputs), hidden, twin.parameters())

        kinds = [tuple((name, p.shape, p.requires_grad) for name, p in block.named_parameters()) for block in blocks]
        traces = {
            kind: measure(block, tracer, **inputs) for kind, block in dict(zip(kinds, blocks, strict=True)).items()
        }

        floor, columns = empty(TOKENS, dtype=torch.float32), 4096
        softmax = tracer(lambda x: exponentials(x, floor, lm.lm_head.cap)[0], empty(TOKENS, columns))
        per_logit = max(moment.live.token for moment in softmax.moments) / columns
        return Activations([traces[kind] for kind in kinds], measure(lm.model.norm, trace), per_logit)


def _rough(block: nn.Module, config: Any, itemsize: int) -> Trace:
    """A generous bound for a block that cannot be traced, as its work may depend on values (routing, scans)."""
    experts = getattr(config, "num_experts_per_tok", None) or 1
    elements, largest = 0, 0
    for module in block.modules():
        if hasattr(module, "in_features"):
            elements += module.in_features + module.out_features  # type: ignore[operator, assignment]
        else:
            matrices = [p for p in module.parameters(recurse=False) if p.ndim > 1]
            elements += sum(sum(p.shape[-2:]) * (experts if p.ndim > 2 else 1) for p in matrices)
        largest = max([largest, *(p.nbytes for p in module.parameters(recurse=False))])
    token = elements * (2 * itemsize + 2)
    for name, decay in (*block.named_parameters(), *block.named_buffers()):
        if name.endswith("A_log"):  # a scan in plain PyTorch keeps a state, or a chunk's scores, for every token
            token += decay.numel() * (32 if decay.ndim > 1 else 2**15)
    drops = any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
    scores = config._attn_implementation != "sdpa" or drops
    pair = getattr(config, "num_attention_heads", 0) * 16 if scores else 4  # all heads' scores, or one mask
    trained = Weights.of(block.parameters()).trained * itemsize
    return Trace((Moment(Size(2 * largest, 1.5 * token, 2 * pair), trained),), Size(0, token, pair))
