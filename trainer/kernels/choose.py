"""Picks the kernels: for each operation, the fastest one that passes the start-up check on every rank."""

import logging
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from trainer.config import Config
from trainer.distributed.job import World
from trainer.errors import UserError
from trainer.kernels.check import TOLERANCE, AttentionShape, DeltaShape, autotune, kernel_error
from trainer.kernels.layout import Kernels
from trainer.kernels.varlen import Flash3
from trainer.resources import hub

log = logging.getLogger(__name__)

# Fastest first. FlashAttention-3 leads on Hopper: it is prebuilt, and -4's kernels for that card follow its design.
PREFERENCE = {"attention": ["flash-attn-3", "flash-attn-4", "torch-varlen"], "delta": ["fla-core"]}
INSTALL = 'pip install ".[flash]"'
NO_EXTRA = f"the flash extra is not installed (in Espalier's folder, run {INSTALL})"
# As PyTorch's allocator, the driver, Triton and cuBLAS word it.
OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED")


def choose_kernels(config: Config, world: World, heads: AttentionShape, delta: DeltaShape | None) -> Kernels:
    """Every rank calls it, and gets the same kernels or the same UserError."""
    asked = config.kernels
    if world.device.type == "cpu":
        if asked.named_gpu_kernels:
            raise UserError(f"{asked.named_gpu_kernels[0]} needs a GPU, and this job runs on a CPU. Set it to auto.")
        return Kernels(attention="cpu-tiles" if asked.attention == "auto" else asked.attention)
    if config.precision == "fp32":  # the fast kernels would round to 16 bits or TF32
        return Kernels()
    kernels = Kernels(attention=_choose_attention(config, world, heads))
    if delta is not None:
        kernels = replace(kernels, delta=_choose_delta(config, world, delta))
    torch.cuda.empty_cache()
    return kernels


def suited_attention(capability: tuple[int, int], heads: AttentionShape) -> list[str]:
    """The kernels that were written for this generation of card and these heads."""
    # On Blackwell, FlashAttention-4 has no kernel between 128 and 256. TRL found 256 unreliable with a window.
    blackwell_heads = heads.dim <= 128 or (heads.dim == 256 and not heads.windowed)
    if capability[0] == 9 and heads.dim <= 256:
        return ["flash-attn-3", "flash-attn-4", "torch-varlen"]
    if capability[0] in (10, 11) and blackwell_heads:
        return ["flash-attn-4", "torch-varlen"]
    return ["torch-varlen"]  # for Ampere, Ada and RTX Blackwell, the others have only FlashAttention-2's design


def _choose_attention(config: Config, world: World, heads: AttentionShape) -> str:
    suited = suited_attention(torch.cuda.get_device_capability(world.device), heads)
    auto = config.kernels.attention == "auto"

    def obstacle(name: str) -> str | None:
        if name not in suited:
            return f"it does not serve heads of size {heads.dim} on the {torch.cuda.get_device_name(world.device)}"
        needs_extra = name == "flash-attn-4" or (name == "flash-attn-3" and hub.kernel_repo(config) is None)
        return NO_EXTRA if needs_extra and not hub.has_flash_extra() else None

    def error(name: str) -> float:
        if name == "flash-attn-3" and (repo := hub.kernel_repo(config)):
            Flash3.load(hub.kernel_folder(repo))
        if name == "flash-attn-4":
            log.info("Compiling flash-attn-4 for this GPU and these heads.")
        with warnings.catch_warnings(record=True):  # flash-attn-4 prints a page of deprecations on every rank
            return kernel_error(Kernels(attention=name), heads, world.device, torch.bfloat16)

    chosen = _Vote("attention", world, obstacle, error).winner(config.kernels.attention)
    if auto and all(world.gather(obstacle("flash-attn-4") == NO_EXTRA)) and world.rank == 0:
        log.warning("Attention runs on PyTorch's FlashAttention-2. This GPU has faster kernels, but %s.", NO_EXTRA)
    return chosen


def _choose_delta(config: Config, world: World, shape: DeltaShape) -> str:
    def error(name: str) -> float:
        log.info("Compiling and autotuning %s. That takes minutes the first time on a node.", name)
        autotune(Kernels(delta=name), shape, world.device, torch.bfloat16)
        return kernel_error(Kernels(delta=name), shape, world.device, torch.bfloat16)

    return _Vote("delta", world, lambda name: None, error).winner(config.kernels.delta)


@dataclass(frozen=True)
class _Vote:
    """The ranks' choice for one operation. A kernel that fails on one rank is used on none."""

    operation: str
    world: World
    obstacle: Callable[[str], str | None]  # why this rank cannot even try a kernel
    error: Callable[[str], float]  # the start-up check on this rank

    def winner(self, asked: str) -> str:
        if asked == "reference":
            return asked
        refusals: list[str] = []
        for name in PREFERENCE[self.operation] if asked == "auto" else [asked]:
            reasons = self.world.gather(self.obstacle(name))
            if asked == "auto" and all(reasons):
                continue
            if not any(reasons):
                with self.world.raising_together(UserError):
                    reason = self._failure(name)
                reasons = self.world.gather(reason)
            if not any(reasons):
                for refusal in refusals if self.world.rank == 0 else []:
                    log.warning("%s All ranks use %s instead.", refusal, name)
                return name
            refusals.append(f"The {name} kernel cannot be used {_by_rank(reasons)}.")
        key = f"kernels.{self.operation}"
        remedy = f"Fix that, or set {key}=auto."
        if asked == "auto":
            remedy = (
                f"No fast {self.operation} kernel is left. Fix the cause; constraints.txt has the tested versions. "
                f"Or set {key}=reference, which is much slower."
            )
        raise UserError("\n".join([*refusals, remedy]))

    def _failure(self, name: str) -> str | None:
        try:
            error = self.error(name)
        except UserError as failure:
            return str(failure)
        except Exception as failure:  # a kernel library can fail in any way on hardware it does not support
            if OUT_OF_MEMORY.search(str(failure)):
                raise UserError(
                    f"Rank {self.world.rank}'s GPU ran out of memory while checking {name}, before the model was "
                    "loaded. Look for another process on it with nvidia-smi."
                ) from None
            return f"{type(failure).__name__}: {failure}"
        return None if error <= TOLERANCE else f"it is off from its reference by {error:.2g} (relative)"


def _by_rank(reasons: list[str | None]) -> str:
    """Each distinct reason once, with the ranks that gave it."""
    parts = []
    for reason in dict.fromkeys(filter(None, reasons)):
        ranks = [str(rank) for rank, theirs in enumerate(reasons) if theirs == reason]
        where = "any rank" if len(ranks) == len(reasons) else f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
        parts.append(f"on {where}: {reason.strip().rstrip('.')}")
    return "; nor ".join(parts)
