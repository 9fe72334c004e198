"""The typed schema. Its defaults are the only defaults. docs/keys.yaml says what each key means."""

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
    revision: str | None = None
    overrides: Annotated[dict[str, JsonValue], BeforeValidator(_from_json)] = {}


class KernelsConfig(Section):
    attention: Literal["auto", "flash-attn-3", "flash-attn-4", "torch-varlen", "reference"] = "auto"
    delta: Literal["auto", "fla-core", "reference"] = "auto"

    @property
    def named_gpu_kernels(self) -> list[str]:
        """The settings that ask for a kernel which runs only on a GPU, in 16 bits."""
        return [f"kernels.{key}={name}" for key, name in self if name not in ("auto", "reference")]


class AdapterConfig(Section):
    name: Literal["lora", "qlora", "none"] = "lora"
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32.0
    dropout: Fraction = 0.0
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    embeddings: Literal["auto", "all", "none"] = "auto"
    token_ids: list[NonNegativeInt] = []
    reset_ids: list[NonNegativeInt] = []

    @property
    def trains_every_row(self) -> bool:
        return self.name == "none" or self.embeddings == "all"


class PackingConfig(Section):
    name: Literal["tree", "flat", "none"] = "tree"
    tokens: PositiveInt | Literal["auto"] = "auto"


def _offload(value: Any) -> Any:
    return ("all" if value else "none") if isinstance(value, bool) else value


class ParallelConfig(Section):
    name: Literal["auto", "ddp", "fsdp", "hsdp", "zero1", "zero2", "zero3"] = "auto"
    shard_size: PositiveInt | None = None
    offload: Annotated[Literal["none", "optimizer", "all"], BeforeValidator(_offload)] = "none"
    recompute: NonNegativeInt | Literal["auto", "all"] = "auto"
    offload_activations: Switch = "auto"
    timeout_minutes: PositiveFloat = 30.0


class OptimConfig(Section):
    name: Literal["adamw", "adamw8bit", "sgd"] = "adamw"
    lr: NonNegativeFloat = 2e-4
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    max_grad_norm: PositiveFloat | None = 1.0

    @model_validator(mode="before")
    @classmethod
    def _without_null_rate(cls, values: Any) -> Any:
        unset = isinstance(values, dict) and values.get("lr") is None
        return {key: value for key, value in values.items() if key != "lr"} if unset else values


# They are plug-ins: nothing outside their package names one.
OBJECTIVES = tuple(module.name for module in iter_modules(import_module("trainer.objectives").__path__))


class ObjectiveConfig(Section):
    name: Literal[OBJECTIVES] = "sft"  # type: ignore[valid-type]
    beta: PositiveFloat = 0.1

    def build(self) -> Any:
        """A `trainer.objectives.Objective`."""
        return getattr(import_module(f"trainer.objectives.{self.name}"), str(self.name).title().replace("_", ""))(self)


class TrainConfig(Section):
    batch_size: PositiveInt = 32
    epochs: PositiveInt = 1
    max_steps: PositiveInt | None = None
    seed: NonNegativeInt = 0
    init_from: str | None = None
    extend: bool = False
    max_skipped_steps: PositiveInt = 3


class EvalConfig(Section):
    every_steps: PositiveInt | None = None
    patience: PositiveInt | None = None
    threshold: NonNegativeFloat = 0.0


class CheckpointConfig(Section):
    every_steps: PositiveInt | None = None
    every_minutes: PositiveFloat | None = 30.0
    keep: PositiveInt = 2
    snapshots: list[Annotated[float, Field(gt=0, le=1)]] = []


class RunConfig(Section):
    name: str | None = None
    dir: str | None = None


class CacheConfig(Section):
    dir: str | None = None


class WandbConfig(Section):
    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    timeout_seconds: PositiveFloat = 30.0

    @property
    def enabled(self) -> bool:
        return self.mode != "disabled" if self.mode else bool(self.project)


class ProfileConfig(Section):
    steps: list[PositiveInt] = []
    ranks: list[NonNegativeInt] = [0]


class Config(Section):
    model: ModelConfig = ModelConfig()
    precision: Literal["bf16", "fp32", "fp8"] = "bf16"
    compile: Switch = "auto"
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
