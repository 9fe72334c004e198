"""A sharded model with three primitives: forward, forward_backward and optim_step.

Every rank makes the same calls with the same data, and gets the same results. Other calls are refused.
"""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.config import Config
from trainer.config.compose import flatten
from trainer.distributed.agreement import Rounded, agree, agreeing
from trainer.distributed.job import Job, World
from trainer.engines import Setup, build_engine
from trainer.errors import UserError, suggest
from trainer.kernels.choose import choose_kernels
from trainer.kernels.layout import Kernels
from trainer.kernels.rows import upload
from trainer.learner.batch import Batch, Datum
from trainer.learner.losses import LOSSES, Loss, Targets, cross_entropy
from trainer.learner.random_stream import RandomStream
from trainer.learner.trial import fit
from trainer.model.build import FreshWeights, compute_dtype, open_model
from trainer.model.families import why_unpacked
from trainer.model.flops import training_flops
from trainer.model.lora import out_of_reach
from trainer.model.scorer import DeviceForest, PackedScorer, Scorer
from trainer.model.weights import Weights
from trainer.packing import Packer
from trainer.packing.balance import GATHERED_PER_TOKEN
from trainer.planner import Settings, Workload, choose_settings, given_settings
from trainer.resources.environment import reuse_freed_memory
from trainer.resources.hub import model_folder

log = logging.getLogger(__name__)

LossFunction = Callable[[Sequence[Datum], list[Tensor]], Tensor]
Passed = tuple[Tensor, float, float]  # all ranks' log-probabilities on the host; seconds computing, and waiting
ROUND_TOKENS = {"cuda": 8, "cpu": 32}  # a GPU's products like aligned sizes, and a CPU generates code for each size
COMPILE_FLOPS = {"cuda": 2e16, "cpu": 4e13}  # a rank's work from which compiling pays for itself
# What the mixers' gathers along shared prefixes add to a micro-batch's time on a GPU, estimated from their bytes.
GATHERING = {"attention": 0.01, "delta": 0.03}
# Paths are not among them, since they may differ between nodes.
SAME_ON_ALL_RANKS: dict[str, Any] = {
    **dict.fromkeys(["precision", "adapter", "packing", "parallel", "optim", "objective"], True),
    "data": {"max_length"},
    "train": {"seed"},
}


@dataclass(frozen=True)
class Output:
    batch: Batch
    flat: Tensor  # [targets], log-probabilities
    losses: Tensor  # [groups], sums
    compute_seconds: float
    wait_seconds: float  # for the slowest rank

    @cached_property
    def logprobs(self) -> list[Tensor]:
        """For each datum, [length]: its targets' log-probabilities, and 0 where the weight is 0."""
        return self.batch.by_datum(self.flat)

    @property
    def metrics(self) -> dict[str, float]:
        loss, tokens, sequences = float(self.losses.sum()), len(self.flat), len(self.batch.data)
        return {
            "loss:sum": loss,
            "loss:mean": loss / max(tokens, 1),
            "tokens:sum": float(tokens),
            "n_sequences:sum": float(sequences),
            "response_length:mean": tokens / sequences,
        }


class Learner:
    def __init__(
        self,
        config: Config,
        world: World | None = None,
        workload: Workload | None = None,
        model: tuple[Scorer, Weights] | None = None,
    ) -> None:
        """`model` replaces the one at `model.path`. Without a `world`, the learner joins the launcher's ranks."""
        self.config = config
        scorer, base = model or open_model(config, model_folder(config))
        self.world = world or Job(config.parallel.timeout_minutes).connect()
        agree(self.world, "Learner", **dict(flatten(config.model_dump(include=SAME_ON_ALL_RANKS))))
        self.random = RandomStream(self.world.device, config.train.seed + self.world.data.rank)
        # A reference is scored without dropout, and the noise would count as a preference.
        self._uses_dropout = not config.objective.build().reference
        longest = min(config.data.max_length, scorer.position_limit or config.data.max_length)
        self._workload = workload = workload or Workload(longest, rows_per_token=GATHERED_PER_TOKEN)
        device, dtype = self.world.device, compute_dtype(config)
        if config.precision == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            raise UserError(f"The {torch.cuda.get_device_name()} has no FP8 products. Use precision=bf16.")
        self.vocabulary = len(scorer.lm.get_input_embeddings().weight)
        self.flops = training_flops(scorer)
        self.unreached = out_of_reach(scorer.lm, scorer.runner.blocks) if config.adapter.name != "none" else []
        self._why_unpacked = why_unpacked(scorer.lm.config)
        if not scorer.packs and (named := config.kernels.named_gpu_kernels):
            raise UserError(f"{named[0]} is for packed models, and {self._why_unpacked}. Set it to auto.")
        self.kernels = choose_kernels(config, self.world, *scorer.mixers) if scorer.mixers else Kernels()
        self.compiled = scorer.packs and self._worth_compiling(workload)
        given = given_settings(config, scorer, device.type)
        settings = given or choose_settings(config, scorer, self.world, workload)
        weights = FreshWeights(scorer, base, config, device)
        self.engine = build_engine(Setup(settings.engine, scorer, weights, dtype, config, self.world))
        if self.compiled and isinstance(scorer, PackedScorer):
            scorer.compile_regions()
        self.apply(settings)
        if not given:
            fit(self, workload)
        elif device.type == "cuda":
            log.info("No memory setting is auto, so there is no memory trial.")
        self._has_gradient = False  # the trial's was zero
        if device.type == "cpu":
            reuse_freed_memory()

    def apply(self, settings: Settings) -> None:
        """Change the token budget or the recomputation. Results stay the same."""
        scorer = self.engine.scorer
        self.settings = settings
        mode = self.config.packing.name if scorer.packs else "none"
        synchronous = settings.engine not in ("ddp", "zero1")
        # No more gathered rows than memory was planned for. A CPU's attention does not gather by path.
        gathers = self.kernels.attention != "cpu-tiles"
        rows = self._workload.rows_per_token if gathers else math.inf
        least_saving = max(GATHERING[mixer] for mixer in self.kernels_in_use) if gathers else 0.0
        self.packer = Packer(mode, settings.tokens, self.flops, synchronous, rows, least_saving)
        scorer.runner.offload, scorer.runner.keep_attention = settings.offload_activations, settings.keep_attention

    def recomputed(self, tokens: int) -> int:
        """How many blocks a micro-batch of this size recomputes."""
        return self.settings.recomputed(tokens, self._workload.longest, len(self.engine.scorer.runner.blocks))

    @property
    def kernels_in_use(self) -> dict[str, str]:
        scorer = self.engine.scorer
        if not scorer.mixers:
            return {"attention": f"transformers-{scorer.lm.config._attn_implementation}"}
        return {"attention": self.kernels.attention} | ({"delta": self.kernels.delta} if scorer.mixers[1] else {})

    def describe(self) -> list[str]:
        """Lines for the start of a run."""
        scorer, settings = self.engine.scorer, self.settings
        kernels = ", ".join(f"{operation} {name}" for operation, name in self.kernels_in_use.items())
        trained = sum(piece.shape.numel() for piece in self.engine.masters().values())
        in_budget = self.recomputed(settings.tokens)
        notes = {
            f" ({settings.recompute} for the longest sample)": in_budget != settings.recompute,
            ", their inputs offloaded": settings.offload_activations,
            ", except for attention": settings.keep_attention and settings.recompute,
        }
        lines = [
            f"Engine: {settings.engine} on {self.world.size} x {self.world.device.type}, {self.config.precision}, "
            f"{trained:,} trained weights.",
            f"Kernels: {kernels}; blocks are {'' if self.compiled else 'not '}compiled.",
            f"Packing: {self.packer.mode}, {settings.tokens:,} tokens a micro-batch; {in_budget} of "
            f"{len(scorer.runner.blocks)} blocks recomputed{''.join(note for note, holds in notes.items() if holds)}.",
        ]
        if self._why_unpacked:
            lines.append(f"This model runs one sample at a time through its own forward: {self._why_unpacked}.")
        if self.config.adapter.dropout and not self._uses_dropout:
            lines.append("Dropout is off, as always under DPO, so adapter.dropout has no effect.")
        if self.unreached:
            lines.append(f"LoRA cannot reach these weights of each block: {', '.join(self.unreached)}.")
        return lines

    def pack(self, data: Sequence[Datum], group_sizes: Sequence[int] | None = None, coupled: bool = False) -> Batch:
        """Safe to call from another thread, ahead of the step that uses the batch."""
        data_axis = self.world.data
        batch = Batch(data, self.packer, self.vocabulary, data_axis.rank, data_axis.size, group_sizes, coupled)
        for number, example in enumerate(batch.examples):
            if (limit := self.engine.scorer.position_limit) and len(example.tokens) > limit:
                raise UserError(f"Datum {number} is longer than the model's table of {limit:,} positions. Shorten it.")
        return batch

    def forward(self, data: Sequence[Datum], loss: str | LossFunction = "cross_entropy") -> Output:
        return self._call(data, loss, None)

    def forward_backward(
        self, data: Sequence[Datum], loss: str | LossFunction = "cross_entropy", scale: float = 1.0
    ) -> Output:
        """Add the gradient of `scale` times the summed loss to what has accumulated."""
        return self._call(data, loss, scale)

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Clip, update and clear the gradient. The update is skipped if the gradient is not finite."""
        with agreeing(self.world, "optim_step") as arguments:
            if not self._has_gradient:
                raise UserError("There is no gradient to step on. Call forward_backward before optim_step.")
            arguments["learning rate"] = lr = self.config.optim.lr if lr is None else float(lr)
            if not math.isfinite(lr):
                raise UserError(f"The learning rate is {lr}. Give optim_step a finite one.")
        norm = self.engine.step(lr)
        self._has_gradient = False
        return {"grad_norm:mean": norm, "update_successful:mean": float(math.isfinite(norm))}

    def run(self, batch: Batch, loss: Loss, scale: float | None) -> Output:
        """A packed batch's forward pass, and with a `scale` its backward pass."""
        agree(self.world, "a step" if scale is not None else "an evaluation", data=batch.digest, scale=scale)
        return self._run(batch, loss, scale)

    def logprobs(self, batch: Batch, training: bool) -> Tensor:
        """[targets]: bit for bit what the next `run` would compute, with a `scale` if `training`. Changes nothing."""
        agree(self.world, "logprobs", data=batch.digest)
        return self._preview(batch, training)[0]

    def _call(self, data: Sequence[Datum], loss: str | LossFunction, scale: float | None) -> Output:
        with agreeing(self.world, "forward" if scale is None else "forward_backward") as arguments:
            batch = self.pack(data)
            if not callable(loss):
                _check_loss(loss, data)
            arguments.update(data=batch.digest, loss="a function" if callable(loss) else loss)
            arguments["scale"] = None if scale is None else repr(float(scale))  # as text, NaN equals itself
        if callable(loss):
            return self._two_passes(batch, lambda flat: loss(data, batch.by_datum(flat)), scale)
        return self._run(batch, LOSSES[loss][0], scale)

    def _run(self, batch: Batch, loss: Loss, scale: float | None) -> Output:
        if scale is not None and batch.needs_two_passes:
            return self._two_passes(batch, lambda logprobs: loss(logprobs, batch.targets), scale)
        with self._mode(training=scale is not None):
            flat, *seconds = self._pass(batch, loss, batch.targets, scale)
        return Output(batch, flat, loss(flat.double(), batch.targets), *seconds)

    def _two_passes(self, batch: Batch, loss: Callable[[Tensor], Tensor], scale: float | None) -> Output:
        """For a loss that couples micro-batches: its gradient by each log-probability becomes that target's weight."""
        flat, compute, wait = self._preview(batch, training=scale is not None)
        with agreeing(self.world, "the loss function") as results, torch.enable_grad():
            losses = loss(flat.requires_grad_())
            results["value"] = Rounded.of(losses)
            if scale is not None:
                (gradient,) = torch.autograd.grad(losses.sum(), flat)
                results["gradient"] = Rounded.of(gradient)
        if scale is not None:
            with self._mode(training=True):
                _, more, longer = self._pass(batch, cross_entropy, replace(batch.targets, weights=-gradient), scale)
            compute, wait = compute + more, wait + longer
        return Output(batch, flat.detach(), losses.detach().double().flatten(), compute, wait)

    def _preview(self, batch: Batch, training: bool) -> Passed:
        """The forward half of the next pass, with its dropout masks.

        Autograd stays on for training, because blocks that are compiled without it are fused and rounded differently.
        """
        with self.random.rewinding(), self._mode(training):
            return self._pass(batch, cross_entropy, batch.targets, None)

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        self.engine.scorer.train(training and self._uses_dropout)
        with torch.set_grad_enabled(training), self.random.drawing():
            yield

    def _pass(self, batch: Batch, loss: Loss, targets: Targets, scale: float | None) -> Passed:
        began, device = time.perf_counter(), self.world.device
        multiple = ROUND_TOKENS[device.type] if self.engine.scorer.packs else 1
        flat = torch.zeros(len(targets.group), device=device)
        targets = targets.map(lambda column: upload(column.numpy(), device))
        for micro in batch.micro_batches:
            forest = DeviceForest(micro.forest.rounded(multiple), device, self.kernels)
            index = upload(micro.index, device)
            self.engine.scorer.runner.recompute = self.recomputed(len(micro.forest.tokens))
            logprobs = self.engine.forward(forest).logprobs[: len(index)]  # none of a filler's
            flat[index] = logprobs.detach()
            if scale is not None:
                total = loss(logprobs, targets.select(index)).sum() * scale
                self.engine.backward(total, last=micro is batch.micro_batches[-1])
                self._has_gradient = True
            del logprobs  # with no backward pass, its graph still holds the activations
        self.world.synchronize()
        computed = time.perf_counter()
        dist.all_reduce(flat, group=self.world.data.group)
        return flat.cpu(), computed - began, time.perf_counter() - computed

    def _worth_compiling(self, workload: Workload) -> bool:
        if self.config.compile != "auto":
            return self.config.compile == "on"
        kind = self.world.device.type
        # A GPU trains compiled however short the run is: memory is planned for it, and a trial run should be like
        # the real one.
        wanted = kind == "cuda" and (workload.trains or workload.run_tokens is None)
        if not wanted and (workload.run_tokens or 0) * self.flops.token / self.world.data.size <= COMPILE_FLOPS[kind]:
            return False
        if all(self.world.gather(bool(shutil.which("g++")))):
            return True
        if kind == "cuda":
            raise UserError(
                "Compiling needs g++ on every node's PATH. Install it, or accept slower steps: compile=off."
            )
        log.warning("Nothing is compiled, because there is no g++ on the PATH.")
        return False


def _check_loss(name: str, data: Sequence[Datum]) -> None:
    if name not in LOSSES:
        raise UserError(f"There is no loss '{name}'. {suggest(name, LOSSES)} Choices: {', '.join(LOSSES)}.")
    for number, datum in enumerate(data):
        if missing := [field for field in LOSSES[name][1] if getattr(datum, field) is None]:
            raise UserError(f"Datum {number} has no {' and no '.join(missing)}, which loss '{name}' needs.")
