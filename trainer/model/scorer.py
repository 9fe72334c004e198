"""The root module: a forest in, its targets' log-probabilities out."""

import inspect
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.kernels.check import AttentionShape, DeltaShape
from trainer.kernels.head import Exponentials, Scoring, exponentials, target_logprobs
from trainer.kernels.layout import Kernels, Layout
from trainer.kernels.rows import upload
from trainer.model.blocks import BlockRunner, compile_rows, find_blocks, mark_rows
from trainer.model.families import FAMILIES
from trainer.model.families.qwen3_5 import ForestDeltaNet
from trainer.packing import Forest
from trainer.resources.model_config import position_limit


class DeviceForest:
    """A forest's arrays on the device. It must outlive the backward pass, which reads its layout again."""

    def __init__(self, forest: Forest, device: torch.device, kernels: Kernels) -> None:
        self.tokens, self.positions, self.nodes, self.labels, self.slots = (
            upload(array, device)
            for array in (forest.tokens, forest.positions, forest.nodes, forest.labels, forest.slots)
        )
        self.layout = Layout(forest.parents, device, kernels)


class Head(nn.Module):
    """Replaces the output layer, so that its weight is read only inside its owner's forward."""

    def __init__(self, weight: nn.Parameter, cap: float | None) -> None:
        super().__init__()
        self.weight, self.cap = weight, cap
        self.exponentials: Exponentials = exponentials
        self.token_ids: Tensor | None  # [tokens], whose rows of the weight `token_rows` replaces
        self.token_rows: nn.Parameter | None
        self.register_buffer("token_ids", None, persistent=False)
        self.register_parameter("token_rows", None)

    def compile_softmax(self) -> None:
        compiled = compile_rows(exponentials)

        def marked(logits: Tensor, floor: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
            if 1 in logits.shape:
                return exponentials(logits, floor, cap)
            mark_rows(0, logits, floor)
            mark_rows(1, logits)
            return compiled(logits, floor, cap)

        self.exponentials = marked

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        scoring = Scoring(labels, self.token_ids, self.cap, self.exponentials)
        return target_logprobs(hidden, self.weight, self.token_rows, scoring)


class Scores(NamedTuple):
    logprobs: Tensor  # [targets], in fp32 and in the examples' order


class Scorer(nn.Module):
    """Wraps a Transformers model `lm`, whose parameter names are the ones used everywhere else."""

    packs: ClassVar[bool]
    mixers: tuple[AttentionShape, DeltaShape | None] | None = None  # the head sizes that our kernels see

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm, self.position_limit = lm, position_limit(lm)
        self.runner = BlockRunner(find_blocks(lm, set(lm._no_split_modules or ())))

    def shard_units(self) -> list[nn.Module]:
        """The modules that are gathered one at a time. What they leave is gathered with the root."""
        return self.runner.blocks


class PackedScorer(Scorer):
    """Runs a whole forest, on our mixers and our head."""

    packs = True

    def __init__(self, lm: Any) -> None:
        super().__init__(lm)
        config, heads = lm.config, lm.config.num_attention_heads
        if swap_mixers := FAMILIES[config.model_type]:
            swap_mixers(lm)
        lm.lm_head = Head(lm.lm_head.weight, getattr(config, "final_logit_softcapping", None))
        dim, window = getattr(config, "head_dim", None), getattr(config, "sliding_window", None)
        attention = AttentionShape(heads, config.num_key_value_heads, dim or config.hidden_size // heads, bool(window))
        self.mixers = attention, next((m.shape for m in lm.modules() if isinstance(m, ForestDeltaNet)), None)

    def compile_regions(self) -> None:
        """Compile the token-wise work."""
        self.runner.compile()
        self.lm.lm_head.compile_softmax()

    def shard_units(self) -> list[nn.Module]:
        if self.lm.config.tie_word_embeddings:
            return self.runner.blocks
        return [self.lm.get_input_embeddings(), *self.runner.blocks, self.lm.lm_head]

    def forward(self, forest: DeviceForest) -> Scores:
        inputs = {"input_ids": forest.tokens[None], "position_ids": forest.positions[None]}
        hidden = self.lm.model(**inputs, use_cache=False, forest=forest.layout.handle).last_hidden_state
        return Scores(self.lm.lm_head(hidden.squeeze(0).index_select(0, forest.nodes), forest.labels)[forest.slots])


class UnpackedScorer(Scorer):
    """Runs one sample through the model's own forward."""

    packs = False

    def forward(self, sample: DeviceForest) -> Scores:
        if "logits_to_keep" in inspect.signature(self.lm.forward).parameters:
            logits = self.lm(input_ids=sample.tokens[None], use_cache=False, logits_to_keep=sample.nodes).logits[0]
        else:
            logits = self.lm(input_ids=sample.tokens[None], use_cache=False).logits[0, sample.nodes]
        return Scores(-F.cross_entropy(logits.float(), sample.labels, reduction="none")[sample.slots])
