"""The `kernels.*` keys."""

from typing import Literal

from trainer.config.base import Section


class KernelsConfig(Section):
    attention: Literal["auto", "flash-attn-3", "flash-attn-4", "torch-varlen", "reference"] = "auto"
    delta: Literal["auto", "fla-core", "reference"] = "auto"

    @property
    def named_gpu_kernels(self) -> list[str]:
        """The settings that ask for a kernel which runs only on a GPU, in 16 bits."""
        return [f"kernels.{key}={name}" for key, name in self if name not in ("auto", "reference")]
