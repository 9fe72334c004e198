"""`zero1`, `zero2` and `zero3`: DeepSpeed. All use of its internals is in this file.

DeepSpeed partitions, gathers and reduces. It then hands its flat fp32 partition to `_Bridge`, which runs
the shared optimizer on the pieces inside it.
"""

import logging
import math
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.utils import groups, set_z3_leaf_modules
from torch import Tensor, nn

from trainer.distributed.job import limit_waiting
from trainer.engines.base import Engine, Setup
from trainer.engines.optimizer import Optimizer, host_threads
from trainer.engines.pieces import Piece, materialize, move_buffers, whole
from trainer.model.scorer import DeviceForest, Scores


class _Bridge(torch.optim.Optimizer):
    def __init__(self, parameters: list[nn.Parameter], update: Callable[[Tensor], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.update = update

    def step(self, closure: Any = None) -> Any:
        (partition,) = self.param_groups[0]["params"]
        self.update(partition.grad)


def _pack_view(saved: Tensor) -> Any:
    """A saved view of a gathered weight, such as its transpose, would keep it in memory after its release."""
    base = saved._base
    if base is None or not hasattr(base, "ds_id"):
        return saved if hasattr(saved, "ds_id") else saved.detach()
    return base, saved.shape, saved.stride(), saved.storage_offset() - base.storage_offset()


def _unpack_view(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    base, shape, stride, offset = packed
    return base.detach().as_strided(shape, stride, base.storage_offset() + offset)


def _settings(setup: Setup, stage: int, offload: str) -> dict[str, Any]:
    host = {"device": "cpu", "pin_memory": setup.world.device.type == "cuda"}
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": 2**26, "allgather_bucket_size": 2**26}
    if offload != "none":
        zero["offload_optimizer"] = host
    if offload == "all":
        zero["offload_param"] = host
    if stage == 3:
        zero |= {
            "sub_group_size": 2**62,  # one partition, so that one call sees the whole gradient
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "overlap_comm": True,  # gathers and reductions get streams of their own; see `_publish`
            "memory_efficient_linear": False,  # it patches torch globally
        }
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,  # the default is 1.0
        "bf16": {"enabled": setup.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},  # these two default to bf16
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device before each micro-batch
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


class ZeroEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        self._stage, offload = int(setup.name[-1]), setup.config.parallel.offload
        # With its own offload, stage 2 would accumulate in bf16; there only the moments go to the host.
        stream = self._stage == 2 and offload != "none"
        settings = _settings(setup, self._stage, "none" if stream else offload)
        # On a CPU it would spend minutes compiling an all-reduce that only its inference engine calls.
        with patch.dict(deepspeed.ops.__compatible_ops__, deepspeed_shm_comm=False):
            deepspeed.init_distributed(dist_init_required=False, verbose=False)
        limit_waiting(groups._clone_world_group(), setup.config.parallel.timeout_minutes)  # where its collectives run
        move_buffers(self.scorer, self.world.device)
        self._shapes = {name: p.shape for name, p in self.scorer.lm.named_parameters()}
        self._trained: dict[str, Any] = {n: p for n, p in self.scorer.lm.named_parameters() if p.requires_grad}
        self._place(setup, settings)

        bridge = _Bridge(list(self._trained.values()), self._update)
        self._engine, self._zero, *_ = deepspeed.initialize(model=self.scorer, optimizer=bridge, config=settings)
        if self._stage == 3:
            self._zero._get_norm_groups = self._skip_norm
        self._masters = self._pieces(self._partition())
        for name, piece in self._masters.items():  # DeepSpeed made them from the rounded compute weights
            piece.load(setup.weights, name)
        self.refresh()
        self.optimizer = Optimizer(setup.config.optim, self._masters, self.world.device, 1, stream)
        self._lr = self._norm = math.nan

    def _place(self, setup: Setup, settings: dict[str, Any]) -> None:
        """Stage 3 partitions one parameter at a time, and each rank then reads its own part."""
        for name, parameter in self.scorer.lm.named_parameters():
            materialize(parameter, self.world.device)
            if self._stage < 3:
                whole(parameter).load(setup.weights, name)
            else:
                deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=settings)
                self._shard(name, parameter).load(setup.weights, name)
        if self._stage == 3 and self.scorer.runner.blocks:
            set_z3_leaf_modules(self.scorer, list({type(block) for block in self.scorer.runner.blocks}))

    def _shard(self, name: str, parameter: Any) -> Piece:
        """A stage 3 compute weight, without its padding."""
        size, total = len(parameter.ds_tensor), parameter.ds_numel
        start = min(size * self.world.rank, total)
        return Piece(self._shapes[name], start, parameter.ds_tensor.detach()[: total - start])

    def _partition(self) -> Tensor:
        # The three ZeRO optimizers each have their own name for it.
        names = (
            "fp32_partitioned_groups_flat",
            "single_partition_of_fp32_groups",
            "fp32_groups_flat_partition",
        )
        (partition,) = next(getattr(self._zero, name) for name in names if hasattr(self._zero, name))
        return partition.detach()

    def _pieces(self, flat: Tensor) -> dict[str, Piece]:
        """Cut the fp32 partition, or its gradient, by parameter."""
        pieces = {}
        for name, parameter in self._trained.items():
            start = offset = length = 0
            if self._stage == 3:
                shard = self._shard(name, parameter)
                start, length = shard.start, len(shard.values)
                offset = self._zero.grad_position[self._zero.get_param_id(parameter)][1]
            elif mapping := parameter._hp_mapping:
                start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                offset = mapping.hp_fragment_address.start
            pieces[name] = Piece(self._shapes[name], start, flat[offset : offset + length])
        return pieces

    def _skip_norm(self) -> list[Tensor]:
        """The shared optimizer takes the norm. Stage 3's own would cost two launches a parameter."""
        self.world.synchronize()  # as reading it would: offloaded gradients may still be on their way to the host
        return [torch.zeros(())]

    def _update(self, gradient: Tensor) -> None:
        grads = {name: piece.values for name, piece in self._pieces(gradient).items()}
        self._norm = self.optimizer.step(self._masters, grads, self._lr)

    def forward(self, forest: DeviceForest) -> Scores:
        if self._stage < 3:
            return self._engine(forest)
        with torch.autograd.graph.saved_tensors_hooks(_pack_view, _unpack_view):
            return self._engine(forest)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.backward(loss * self.world.size, scale_wrt_gas=False)  # DeepSpeed averages over ranks

    def step(self, lr: float) -> float:
        self._lr, self._norm = lr, math.nan  # it stays NaN if DeepSpeed finds an overflow and skips the update
        with host_threads(self._masters, self.world.device):  # DeepSpeed scales and casts on the host too
            self._engine.step()
        self._publish()
        return self._norm

    def masters(self) -> dict[str, Piece]:
        return self._masters

    def refresh(self) -> None:
        if self._stage < 3:
            self._zero.update_lp_params()
            return
        self._zero._partition_all_parameters()
        for name, parameter in self._trained.items():
            self._shard(name, parameter).values.copy_(self._masters[name].values)
        self._publish()

    def _publish(self) -> None:
        """Stage 3 gathers on a stream that does not wait for the one on which the weights were written."""
        if self._stage == 3:
            self.world.synchronize()
