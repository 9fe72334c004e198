"""The typed schema. Its defaults are the only defaults. After changing a key, run `python docs/keys.py`."""

import json
import os
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainer.config.base import Section, Switch
from trainer.config.data import DataConfig
from trainer.config.plan import PlanConfig
from trainer.config.slurm import SHELL_KEYS, SlurmConfig
from trainer.errors import UserError
from trainer.utils.credentials import masked

Fraction = Annotated[float, Field(ge=0, lt=1)]


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else {} if value is None else value


class ModelConfig(Section):
    path: str | None = None
    """Hub id or folder, with safetensors weights. Required, unless `train.init_from` supplies it."""
    revision: str | None = None
    """A hub model's branch, tag or commit."""
    overrides: Annotated[dict[str, JsonValue], BeforeValidator(_from_json)] = {}
    """Changes to the model's `config.json`, such as YaRN's `rope_parameters`."""


class KernelsConfig(Section):
    attention: Literal["auto", "flash-attn-3", "flash-attn-4", "torch-varlen", "reference"] = "auto"
    """`auto` takes the first fast kernel that passes the start-up check on every rank."""
    delta: Literal["auto", "fla-core", "reference"] = "auto"
    """The same for Gated DeltaNet."""

    @property
    def named_gpu_kernels(self) -> list[str]:
        """The settings that ask for a kernel which runs only on a GPU, in 16 bits."""
        return [f"kernels.{key}={name}" for key, name in self if name not in ("auto", "reference")]


class AdapterConfig(Section):
    name: Literal["lora", "qlora", "none"] = "lora"
    """`qlora` is LoRA on a 4-bit (NF4) base; `none` is a full fine-tune."""
    rank: PositiveInt = 16
    """LoRA's rank."""
    alpha: PositiveFloat = 32.0
    """The update is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input. Off under DPO."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """Endings of layer names, such as `[q_proj,v_proj]`. Unset: every linear layer of the text decoder."""
    embeddings: Literal["auto", "all", "none"] = "auto"
    """`all` also trains the embeddings and the head; `auto`, only the rows of added and untrained tokens."""
    token_ids: list[NonNegativeInt] = []
    """Tokens whose rows of the embeddings and the head are trained."""
    reset_ids: list[NonNegativeInt] = []
    """Trained tokens whose input embeddings are reinitialized. A run adds those that are zero in the base."""

    @property
    def trains_every_row(self) -> bool:
        return self.name == "none" or self.embeddings == "all"


class PackingConfig(Section):
    name: Literal["tree", "flat", "none"] = "tree"
    """`tree` computes shared prefixes once; `flat` packs without sharing; `none` runs one sample at a time."""
    tokens: PositiveInt | Literal["auto"] = "auto"
    """Distinct tokens in a micro-batch. A longer sample runs alone."""


def _offload(value: Any) -> Any:
    return ("all" if value else "none") if isinstance(value, bool) else value


class ParallelConfig(Section):
    name: Literal["auto", "ddp", "fsdp", "hsdp", "zero1", "zero2", "zero3"] = "auto"
    """The engine: `fsdp` and `hsdp` use FSDP2, and the `zero` stages DeepSpeed."""
    shard_size: PositiveInt | None = None
    """Ranks that share one copy of the model under `hsdp`. Unset: a node's ranks."""
    offload: Annotated[Literal["none", "optimizer", "all"], BeforeValidator(_offload)] = "none"
    """Keep the optimizer state, or also weights and gradients, in host memory. Never turned on automatically."""
    recompute: NonNegativeInt | Literal["auto", "all"] = "auto"
    """Activation checkpointing: how many blocks, from the first. `auto` decides for each micro-batch."""
    offload_activations: Switch = "auto"
    """Keep the recomputed blocks' inputs in host memory."""
    timeout_minutes: PositiveFloat = 30.0
    """How long a collective may wait, or a save or an export may make no progress."""


class OptimConfig(Section):
    name: Literal["adamw", "adamw8bit", "sgd"] = "adamw"
    """`adamw8bit` stores each of AdamW's moments in one byte."""
    lr: NonNegativeFloat = 2e-4
    """Peak learning rate. If not given, it is 1e-5 with `adapter=none`, and 5e-6 with `objective=dpo`."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay. Biases and norms do not decay."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear warmup from 0, as in Transformers."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """`cosine` and `linear` decay to 0; `wsd` holds the peak, then decays linearly."""
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of the steps in which `wsd` decays."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradient clipping threshold; `null` turns clipping off."""

    @model_validator(mode="before")
    @classmethod
    def _without_null_rate(cls, values: Any) -> Any:
        unset = isinstance(values, dict) and values.get("lr") is None
        return {key: value for key, value in values.items() if key != "lr"} if unset else values


# They are plug-ins: nothing outside their package names one.
OBJECTIVES = tuple(module.name for module in iter_modules(import_module("trainer.objectives").__path__))


class ObjectiveConfig(Section):
    name: Literal[OBJECTIVES] = "sft"  # type: ignore[valid-type]
    """The loss: `sft` is cross-entropy on the targets, and `dpo` trains on preference pairs."""
    beta: PositiveFloat = 0.1
    """DPO's beta."""

    def build(self) -> Any:
        """A `trainer.objectives.Objective`."""
        return getattr(import_module(f"trainer.objectives.{self.name}"), str(self.name).capitalize())(self)


class TrainConfig(Section):
    batch_size: PositiveInt = 32
    """Records (chats, pairs or documents) in an optimizer step, over all ranks."""
    epochs: PositiveInt = 1
    """Passes over the data."""
    max_steps: PositiveInt | None = None
    """The run's length, however many epochs that takes. Replaces `train.epochs`."""
    seed: NonNegativeInt = 0
    """Seeds the data order, the adapter's initialization and dropout."""
    init_from: str | None = None
    """Start a new run from these weights: a run's folder, a checkpoint, or a PEFT adapter's folder or hub id."""
    extend: bool = False
    """Let an existing run continue with another length or early-stopping rule."""
    max_skipped_steps: PositiveInt = 3
    """A step with a non-finite gradient is skipped; this many in a row fail the run."""


class EvalConfig(Section):
    every_steps: PositiveInt | None = None
    """Steps between evaluations. Held-out data is also evaluated at step 0 and at the end."""
    patience: PositiveInt | None = None
    """Stop early after this many evaluations in a row without an improvement."""
    threshold: NonNegativeFloat = 0.0
    """An improvement must beat the best evaluation loss by more than this."""


class CheckpointConfig(Section):
    every_steps: PositiveInt | None = None
    """Save at every multiple of this step."""
    every_minutes: PositiveFloat | None = 30.0
    """Save this long after the last save; `null` turns it off."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay. The one with the lowest evaluation loss stays too."""
    snapshots: list[Annotated[float, Field(gt=0, le=1)]] = []
    """Fractions of the run, such as `[0.25,0.5]`, at which to export `snapshot-<step>/`."""


class RunConfig(Section):
    name: str | None = None
    """Unset: the experiment's name, else the model's, else the source's and the objective's, as in `sft-dpo`."""
    dir: str | None = None
    """The run's folder; a run that is already there is resumed. Unset: `outputs/<run.name>`."""


class CacheConfig(Section):
    dir: str | None = None
    """Holds tokenized data, pinned hub commits and memory trials. Unset: `$HF_HOME/espalier`."""


class WandbConfig(Section):
    mode: Literal["online", "offline", "disabled"] | None = None
    """Unset: follows `WANDB_MODE` and `wandb offline` if there is a project, and is `disabled` otherwise."""
    project: str | None = None
    """Setting it turns wandb on. With only `wandb.mode` set, the project is `espalier`."""
    entity: str | None = None
    """The team or user. Unset: your wandb default."""
    timeout_seconds: PositiveFloat = 30.0
    """How long to try to reach wandb at the start, and to upload at the end."""

    @property
    def enabled(self) -> bool:
        return self.mode != "disabled" if self.mode else bool(self.project)


class ProfileConfig(Section):
    steps: list[PositiveInt] = []
    """Steps to trace with `torch.profiler`, such as `[5,6]`."""
    ranks: list[NonNegativeInt] = [0]
    """The ranks that are traced."""


class Config(Section):
    model: ModelConfig = ModelConfig()
    precision: Literal["bf16", "fp32", "fp8"] = "bf16"
    """If not given, a CPU without bf16 instructions uses `fp32`, and a resumed run keeps its own."""
    compile: Switch = "auto"
    """`torch.compile` the blocks. `auto`: always when training on a GPU (needs `g++`), else only for long jobs."""
    kernels: KernelsConfig = KernelsConfig()
    adapter: AdapterConfig = AdapterConfig()
    data: DataConfig = DataConfig()
    packing: PackingConfig = PackingConfig()
    parallel: ParallelConfig = ParallelConfig()
    optim: OptimConfig = OptimConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    run: RunConfig = RunConfig()
    cache: CacheConfig = CacheConfig()
    wandb: WandbConfig = WandbConfig()
    profile: ProfileConfig = ProfileConfig()
    plan: PlanConfig = PlanConfig()
    slurm: SlurmConfig = SlurmConfig()

    @model_validator(mode="after")
    def _derive_rate(self) -> Self:
        rate = self.objective.build().lr or (1e-5 if self.adapter.name == "none" else None)
        if rate and "lr" not in self.optim.model_fields_set:
            self.optim.lr = rate
            self.optim.model_fields_set.remove("lr")  # it is derived again if the adapter is inherited
        return self

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        engine, offload = self.parallel.name, self.parallel.offload
        if offload == "all" and engine in ("ddp", "zero1", "zero2"):
            nearest = "fsdp" if engine == "ddp" else "zero3"
            raise ValueError(
                f"parallel={engine} cannot offload weights. Use parallel.offload=optimizer or parallel={nearest}"
            )
        if self.adapter.name == "qlora" and engine == "zero3":
            raise ValueError("parallel=zero3 cannot shard 4-bit weights. Use parallel=fsdp with adapter=qlora")
        if self.adapter.name == "qlora" and self.precision == "fp8":
            raise ValueError("precision=fp8 cannot run on 4-bit weights. Use precision=bf16, or adapter=lora")
        if self.precision == "fp32" and (named := self.kernels.named_gpu_kernels):
            raise ValueError(f"{named[0]} computes in 16 bits. Set it to auto, or use precision=bf16")
        if self.optim.name == "adamw8bit" and offload != "none":
            raise ValueError("optim=adamw8bit cannot be offloaded. Use optim=adamw, or parallel.offload=none")
        if self.adapter.token_ids and self.adapter.trains_every_row:
            raise ValueError("Every row of the embeddings is trained already. Leave adapter.token_ids out")
        if self.eval.patience and self.data.path and not (self.data.eval_sources or self.data.eval_fraction):
            raise ValueError("eval.patience needs held-out data. Set data.eval_path, eval_split or eval_fraction")
        if self.eval.patience and not self.eval.every_steps:
            raise ValueError("eval.patience counts evaluations, and none falls within the run. Set eval.every_steps")
        return self

    def recorded(self) -> dict[str, Any]:
        """The values that a run's folder may hold, with credentials masked."""
        return masked(self.model_dump(exclude={"slurm": SHELL_KEYS}))

    @property
    def model_path(self) -> str:
        if self.model.path is None:
            raise UserError("model.path is not set. Give a hub id or a folder, or choose an experiment with +exp=NAME.")
        return self.model.path

    @property
    def run_name(self) -> str:
        return self.run.name or Path(self.model_path).resolve().name

    @property
    def run_dir(self) -> Path:
        return Path(self.run.dir or f"outputs/{self.run_name}").expanduser()

    @property
    def cache_dir(self) -> Path:
        """Where tokens and memory-trial results are kept: `cache.dir`, else inside the hub's cache."""
        user_cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
        hub = os.environ.get("HF_HOME", f"{user_cache}/huggingface")
        return Path(self.cache.dir or f"{hub}/espalier").expanduser().absolute()
