"""The learner, for your own training loop. docs/api.md describes it."""

import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.state import HostSnapshot, load_state, save_state
from trainer.checkpoint.store import Checkpoint
from trainer.checkpoint.watchdog import exporting
from trainer.config import Config, load_config
from trainer.distributed.agreement import agree, agreeing
from trainer.distributed.devices import local_device
from trainer.distributed.job import Job, World
from trainer.errors import UserError
from trainer.export.write import export
from trainer.learner.batch import Batch, Datum
from trainer.learner.learner import Output, Passed
from trainer.learner.losses import Loss, Targets
from trainer.model.embeddings import settle_embeddings
from trainer.planner import Workload
from trainer.resources.environment import configure
from trainer.resources.hub import model_folder
from trainer.training.assembly import StartedLearner, default_precision, settle_precision
from trainer.training.inheritance import read_heritage, with_heritage

__all__ = ["Datum", "Learner", "Output", "UserError", "load_config"]


class Learner(StartedLearner):
    """`Learner(load_config(["model.path=..."]))`, on every rank."""

    def __init__(self, config: Config, world: World | None = None, workload: Workload | None = None) -> None:
        configure(config)
        local_device()  # refuses unusable GPUs before anything is downloaded
        self._id = uuid.uuid4().hex
        self._timing: defaultdict[str, float] = defaultdict(float)
        config = with_heritage(config, read_heritage(config)).model_copy(deep=True)
        settle_precision(config, default_precision())
        model_folder(config)  # downloaded before there is a process group, whose collectives time out
        world = world or Job(config.parallel.timeout_minutes).connect()
        base = BaseModel.of(config, world)
        settle_embeddings(config, Path(base.folder), stop_token_ids=())
        super().__init__(config, base, world, workload, config.train.init_from)
        self._id = self.world.gather(self._id)[0]
        self._timing.clear()
        self._serving = self.start.serving if self.start else None  # the template and stop tokens follow the weights

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Its metrics also say where the time went since the last step."""
        with self._timed("optim_step"):
            metrics = super().optim_step(lr)
        timing, self._timing = self._timing, defaultdict(float)
        timing["trainer_step_s"] = timing["forward_backward_s"] + timing["optim_step_s"]
        return metrics | {f"timing/{name}": value for name, value in timing.items()}

    def save_state(self, path: str | Path) -> None:
        """Write weights, optimizer and random state to a new folder."""
        save_state(self, Path(path), self._serving, self.base)

    def load_state(self, path: str | Path, optimizer: bool = True) -> None:
        """Read a checkpoint, or a run's newest, from any engine and rank count."""
        with agreeing(self.world, "load_state"):
            if self._has_gradient:
                raise UserError("A gradient of the current weights is waiting. Call optim_step before load_state.")
        self._serving = load_state(self, Path(path), optimizer, self.base).serving or self._serving

    def export(self, path: str | Path, merge: bool = False) -> None:
        """Write a PEFT adapter, or a whole model."""
        agree(self.world, "export", merge=merge)
        out = Path(path).expanduser().absolute()
        state = out.with_name(f".{out.name}.state-{self._id}")
        HostSnapshot(self, self.base, self._serving).save(state, {}, moments=False)
        writers = self.world.aside()
        with exporting(writers, out, self.config.parallel.timeout_minutes), writers.raising_together(UserError):
            if writers.rank == 0:
                try:
                    export(Checkpoint(state), out, merge)
                finally:
                    shutil.rmtree(state)

    def get_info(self) -> dict[str, Any]:
        config, lora = self.config, self.config.adapter.name != "none"
        arch = self.engine.scorer.lm.config.model_type
        return {
            "type": "get_info",
            "model_data": {"arch": arch, "model_name": config.model_path, "tokenizer_id": config.model_path},
            "model_id": self._id,
            "optimizer_config": {"type": config.optim.name},
            "is_lora": lora,
            "lora_rank": config.adapter.rank if lora else None,
            "model_name": config.model_path,
            "engine": self.engine.name,
            "world_size": self.world.size,
            "kernels": self.kernels_in_use,
            "optimizer_steps": self.engine.optimizer.steps,
        }

    def pack(self, data: Sequence[Datum], group_sizes: Sequence[int] | None = None, coupled: bool = False) -> Batch:
        with self._timed("prepare_batch"):
            return super().pack(data, group_sizes, coupled)

    def _pass(self, batch: Batch, loss: Loss, targets: Targets, scale: float | None) -> Passed:
        with self._timed("forward_only" if scale is None else "forward_backward"):
            return super()._pass(batch, loss, targets, scale)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._timing[f"{name}_s"] += time.perf_counter() - began
        self._timing[f"{name}_calls"] += 1
