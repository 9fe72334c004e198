"""What a peer is told to do, and how it reports back."""

import json
import os
import re
import time
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

Row = dict[str, list[int]]  # input_ids and labels; for DPO, prompt_ids, chosen_ids and rejected_ids
Step = list[list[list[Row]]]  # for each rank, its micro-batches
IGNORED = -100


@dataclass(frozen=True)
class Options:
    """What tuning chooses. The defaults suit a CPU."""

    rows: int = 2  # samples or pairs in a micro-batch, taken in order of length
    packed: bool = False  # a micro-batch is one sequence, with no padding
    rounded: bool = False  # lengths are padded to a multiple of 64, so that kernels see fewer shapes
    compiled: bool = False  # each decoder block, with torch.compile
    autocast: bool = True  # without it, frozen weights are still bf16, and LoRA computes in fp32
    keeps_freed: bool = False  # the C allocator does not return memory between steps, as in Espalier
    fsdp: bool = False
    flash: bool = False
    liger: bool = False
    recompute: bool = False
    fp32: bool = False  # all weights and products, in place of bf16; set for the whole comparison

    @property
    def attention(self) -> str:
        newest = 4 if any(distributions(name="flash-attn-4")) else 2
        return f"flash_attention_{newest}" if self.flash else "sdpa"

    @property
    def multiple(self) -> int | None:
        return 64 if self.rounded else None


@dataclass(frozen=True)
class Job:
    folder: str
    model: str
    lora: dict[str, Any] | None  # LoraConfig's arguments; None trains every weight
    beta: float | None  # set for DPO
    lr: float
    options: Options
    steps: list[Step]
    random: bool = False  # `model` holds only a config, and the weights are drawn on the device

    @classmethod
    def read(cls, path: str) -> Job:
        fields = json.loads(Path(path).read_bytes())
        return cls(**fields | {"options": Options(**fields["options"])})

    @property
    def rank(self) -> int:
        return int(os.environ.get("RANK", 0))

    @property
    def ranks(self) -> int:
        return len(self.steps[0])

    @property
    def rows(self) -> list[Row]:
        """This rank's, in the order of their use."""
        return [row for step in self.steps for micro in step[self.rank] for row in micro]


class Recorder:
    """Writes a line for each step to rank<r>.jsonl. A step lasts from the end of the one before it."""

    def __init__(self, job: Job) -> None:
        self._path = Path(job.folder, f"rank{job.rank}.jsonl")
        self.begin()

    def begin(self) -> None:
        Path("/proc/self/clear_refs").write_bytes(b"5")  # resets the kernel's peak RSS, as Espalier does
        self._began = time.perf_counter()

    def step(self, loss: float, grad_norm: float) -> None:
        import torch

        device_gib = None
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            device_gib = torch.cuda.max_memory_allocated() / 2**30
        entry = {
            "seconds": time.perf_counter() - self._began,
            "ended": time.time(),
            "loss": loss,
            "grad_norm": grad_norm,
            "rss_gib": int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20,
            "device_gib": device_gib,
        }
        with self._path.open("a") as file:
            print(json.dumps(entry), file=file)
        self.begin()
