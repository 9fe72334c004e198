"""`fsdp` and `hsdp`: PyTorch's FSDP2."""

import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from trainer.distributed.job import limit_waiting
from trainer.engines.base import Engine, Setup
from trainer.engines.optimizer import Optimizer
from trainer.engines.pieces import Piece, materialize, move_buffers
from trainer.errors import UserError


def shard_size(name: str, wanted: int | None, ranks: int) -> int:
    """How many ranks share one copy of the model. `hsdp` defaults to one copy a node."""
    size = ranks if name == "fsdp" else wanted or int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if ranks % size:
        raise UserError(f"parallel.shard_size={size} does not divide the {ranks} ranks.")
    return size


def _hide_gradients_in_forward(block: torch.nn.Module) -> None:
    """Unreduced sums wait in fp32 on the gathered bf16 weights, and Dynamo refuses to trace such a weight."""
    hidden: list[tuple[Tensor, Tensor]] = []

    def hide(*_: Any) -> None:
        hidden[:] = [(weight, weight.grad) for weight in block.parameters() if weight.grad is not None]
        for weight, _grad in hidden:
            weight.grad = None

    def put_back(*_: Any) -> None:
        while hidden:
            weight, grad = hidden.pop()
            weight.grad = grad

    block.register_forward_pre_hook(hide)  # both inside FSDP's own hooks
    block.register_forward_hook(put_back, prepend=True, always_call=True)


class FsdpEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        parallel, device = setup.config.parallel, self.world.device
        self._shards = shard_size(setup.name, parallel.shard_size, self.world.size)
        replicas = self.world.size // self._shards
        # An adapter's gradients are small enough to keep whole until the last micro-batch.
        self._reduce_once = setup.config.adapter.name != "none"
        self._root: Any = self.scorer

        for parameter in self.scorer.parameters():
            if parameter.requires_grad:
                materialize(parameter, torch.device("meta"), torch.float32)
        move_buffers(self.scorer, device)
        axes = ({"replicate": replicas} if replicas > 1 else {}) | {"shard": self._shards}
        mesh = init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
        for group in mesh.get_all_groups():
            limit_waiting(group, parallel.timeout_minutes)
        self._shard(setup, mesh)
        for block in self.scorer.runner.blocks if self._reduce_once else ():
            _hide_gradients_in_forward(block)
        for parameter in self.scorer.parameters():  # first, so that reading leaves no holes between them
            materialize(parameter, torch.device("cpu") if parallel.offload == "all" else device)
        for name, parameter in self.scorer.lm.named_parameters():
            self._piece(parameter).load(setup.weights, name)
        stream = parallel.offload == "optimizer"
        self.optimizer = Optimizer(setup.config.optim, self.masters(), device, replicas, stream)

    def _shard(self, setup: Setup, mesh: DeviceMesh) -> None:
        offload = setup.config.parallel.offload == "all"
        for module in (*self.scorer.shard_units(), self.scorer):
            fully_shard(
                module,
                mesh=mesh,
                mp_policy=MixedPrecisionPolicy(setup.dtype, torch.float32, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy(self.world.device.type == "cuda") if offload else OffloadPolicy(),
            )

    def _piece(self, parameter: Any) -> Piece:
        """FSDP2 deals out rows, so a shard is one stretch of the flattened parameter."""
        shape = parameter.shape
        first_row = min(math.ceil(shape[0] / self._shards) * (self.world.rank % self._shards), shape[0])
        return Piece(shape, first_row * math.prod(shape[1:]), parameter._local_tensor.detach().view(-1))

    def _trained(self) -> dict[str, Any]:
        for module in self.scorer.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # the root stays gathered after a forward pass with no backward
        return {name: p for name, p in self.scorer.lm.named_parameters() if p.requires_grad}

    def backward(self, loss: Tensor, last: bool) -> None:
        self._root.set_requires_gradient_sync(last or not self._reduce_once)
        self._root.set_requires_all_reduce(last)
        (loss * self.world.size).backward()  # FSDP2 averages over ranks

    def step(self, lr: float) -> float:
        trained = self._trained()
        masters = {name: self._piece(parameter) for name, parameter in trained.items()}
        grads = {
            name: torch.zeros_like(masters[name].values) if p.grad is None else self._piece(p.grad).values
            for name, p in trained.items()
        }
        for parameter in trained.values():
            parameter.grad = None
        return self.optimizer.step(masters, grads, lr)

    def masters(self) -> dict[str, Piece]:
        return {name: self._piece(parameter) for name, parameter in self._trained().items()}

    def refresh(self) -> None:
        """The shards are the masters, and each gather casts them anew."""
