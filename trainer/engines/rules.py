"""Update rules and their state, on flat fp32 pieces."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from trainer.config.schema import OptimConfig
from trainer.engines.host_moments import HostMoments
from trainer.engines.pieces import Piece
from trainer.kernels.bnb import bnb_functional

State = dict[str, dict[str, Piece]]  # kind of moment -> parameter -> piece
MOMENTS = ("exp_avg", "exp_avg_sq")
STREAM_ELEMENTS = 2**24  # of each offloaded moment, in one copy to the device
BLOCK = 256  # elements that share a scale in 8-bit state


def is_decayed(piece: Piece) -> bool:
    """As in Transformers' Trainer, biases and norm weights do not decay."""
    return len(piece.shape) > 1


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
        self._host = None
        if offload:  # each call of `update` then finds its pieces side by side
            self._host = HostMoments(
                dict(sorted(masters.items(), key=lambda item: is_decayed(item[1]))), len(MOMENTS), STREAM_ELEMENTS
            )
        for number, kind in enumerate(MOMENTS):
            self.moments[kind] = {
                name: replace(
                    piece, values=self._host.of(name)[number] if self._host else torch.zeros_like(piece.values)
                )
                for name, piece in masters.items()
            }

    def update(
        self, names: list[str], weights: list[Tensor], grads: list[Tensor], step: int, lr: float, decay: float
    ) -> None:
        fused = partial(self._fused, step=step, lr=lr, decay=decay)
        if self._host:
            self._host.update(names, [weights, grads], fused)
        else:
            fused([weights, grads, *([self.moments[kind][name].values for name in names] for kind in MOMENTS)])

    def _fused(self, tensors: list[list[Tensor]], step: int, lr: float, decay: float) -> None:
        weights, grads, means, squares = tensors
        done = list(torch.full((len(weights),), step - 1.0, device=weights[0].device))
        beta1, beta2 = self.config.betas
        rates = {"beta1": beta1, "beta2": beta2, "lr": lr, "weight_decay": decay, "eps": self.config.eps}
        adamw(weights, grads, means, squares, [], done, fused=True, amsgrad=False, maximize=False, **rates)  # type: ignore[arg-type]


class AdamW8bit(Sgd):
    """bitsandbytes' block-wise AdamW. Checkpoints hold its moments in fp32, so they move between rank counts."""

    def __init__(self, config: OptimConfig, masters: dict[str, Piece], offload: bool) -> None:
        super().__init__(config, masters, offload)
        self.library = bnb_functional()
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
