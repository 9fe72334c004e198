"""Update rules and their state, on flat fp32 pieces."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from trainer.config.schema import OptimConfig
from trainer.engines.pieces import Piece

State = dict[str, dict[str, Piece]]  # kind of moment -> parameter -> piece
MOMENTS = ("exp_avg", "exp_avg_sq")
STREAM_ELEMENTS = 2**26  # how much offloaded state visits the device at a time
BLOCK = 256  # elements that share a scale in 8-bit state


class Sgd:
    def __init__(self, config: OptimConfig, masters: dict[str, Piece], offload: bool) -> None:
        self.config = config
        self.moments: State = {}

    def state(self) -> State:
        return self.moments

    def restore(self, state: State) -> None:
        """The state's pieces are live views, so it is in place already."""

    def update(
        self, names: list[str], weights: list[Tensor], grads: list[Tensor], step: int, lr: float, decay: float
    ) -> None:
        torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, grads, alpha=-lr)


class AdamW(Sgd):
    def __init__(self, config: OptimConfig, masters: dict[str, Piece], offload: bool) -> None:
        super().__init__(config, masters, offload)
        self.offload = offload

        def zeros(like: Tensor) -> Tensor:
            return torch.zeros(len(like), pin_memory=like.is_cuda) if offload else torch.zeros_like(like)

        for kind in MOMENTS:
            self.moments[kind] = {name: replace(piece, values=zeros(piece.values)) for name, piece in masters.items()}

    def update(
        self, names: list[str], weights: list[Tensor], grads: list[Tensor], step: int, lr: float, decay: float
    ) -> None:
        moments = [[self.moments[kind][name].values for name in names] for kind in MOMENTS]
        if not self.offload:
            self._fused([weights, grads, *moments], step, lr, decay)
            return
        for piece in zip(weights, grads, *moments, strict=True):
            for weight, grad, *kept in zip(*(x.split(STREAM_ELEMENTS) for x in piece), strict=True):
                visiting = [x.to(weight.device, non_blocking=True, copy=True) for x in kept]
                self._fused([[x] for x in (weight, grad, *visiting)], step, lr, decay)
                torch._foreach_copy_(kept, visiting)

    def _fused(self, tensors: list[list[Tensor]], step: int, lr: float, decay: float) -> None:
        weights, grads, means, squares = tensors
        done = list(torch.full((len(weights),), step - 1.0, device=weights[0].device))
        beta1, beta2 = self.config.betas
        rates = {"beta1": beta1, "beta2": beta2, "lr": lr, "weight_decay": decay, "eps": self.config.eps}
        adamw(weights, grads, means, squares, [], done, fused=True, amsgrad=False, maximize=False, **rates)  # type: ignore[arg-type]


class AdamW8bit(Sgd):
    """bitsandbytes' block-wise AdamW. Checkpoints hold its moments in fp32, so they move between rank counts."""

    def __init__(self, config: OptimConfig, masters: dict[str, Piece], offload: bool) -> None:
        import bitsandbytes.functional

        super().__init__(config, masters, offload)
        self.library = bitsandbytes.functional
        device = next(iter(masters.values())).values.device
        self.maps = {kind: self.library.create_dynamic_map(signed=kind == "exp_avg").to(device) for kind in MOMENTS}
        self.maps["exp_avg"][0] = -1  # so that a block's scale can be read back from its values, whatever their sign
        self.scales: dict[str, dict[str, Tensor]] = {kind: {} for kind in MOMENTS}
        self.moments = {kind: {} for kind in MOMENTS}
        for kind in MOMENTS:
            for name, piece in masters.items():
                self.moments[kind][name] = replace(piece, values=torch.zeros_like(piece.values, dtype=torch.uint8))
                self.scales[kind][name] = piece.values.new_zeros(math.ceil(len(piece.values) / BLOCK))

    def state(self) -> State:
        def decode(kind: str, name: str, codes: Tensor) -> Tensor:
            return (self.maps[kind][codes.int()] * self.scales[kind][name].repeat_interleave(BLOCK)[: len(codes)]).cpu()

        return {
            kind: {name: replace(piece, values=decode(kind, name, piece.values)) for name, piece in pieces.items()}
            for kind, pieces in self.moments.items()
        }

    def restore(self, state: State) -> None:
        # Not the library's quantizer, which rounds through a coarse table on a CPU.
        for kind, pieces in state.items():
            edges = (self.maps[kind][1:] + self.maps[kind][:-1]) / 2
            for name, piece in pieces.items():
                codes, scales = self.moments[kind][name].values, self.scales[kind][name]
                blocks = torch.nn.functional.pad(piece.values.to(codes.device), (0, -len(codes) % BLOCK)).view(
                    -1, BLOCK
                )
                scales.copy_(blocks.abs().amax(1))
                codes.copy_(torch.bucketize((blocks / scales[:, None]).nan_to_num_(), edges).flatten()[: len(codes)])

    def update(
        self, names: list[str], weights: list[Tensor], grads: list[Tensor], step: int, lr: float, decay: float
    ) -> None:
        (beta1, beta2), (mean, square) = self.config.betas, MOMENTS
        for name, weight, grad in zip(names, weights, grads, strict=True):
            self.library.optimizer_update_8bit_blockwise(
                "adam",
                grad,
                weight,
                state1=self.moments[mean][name].values,
                state2=self.moments[square][name].values,
                beta1=beta1,
                beta2=beta2,
                beta3=0.0,
                alpha=0.0,
                eps=self.config.eps,
                step=step,
                lr=lr,
                qmap1=self.maps[mean],
                qmap2=self.maps[square],
                absmax1=self.scales[mean][name],
                absmax2=self.scales[square][name],
                weight_decay=decay,
            )
