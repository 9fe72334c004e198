"""What a process has asked of the stand-in."""

import ctypes
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Self


@dataclass(frozen=True)
class Counts:
    # Launches by name. A cuBLAS call and a device-to-device copy each count as one, under the function's name.
    kernels: Counter[str] = field(default_factory=Counter, repr=False)
    collectives: Counter[str] = field(default_factory=Counter)  # NCCL calls by name
    matmul_flops: int = 0  # in cuBLAS and cuBLASLt; not those inside attention, Triton or CUTLASS kernels
    fp8_flops: int = 0  # the part of matmul_flops that is in FP8
    syncs: int = 0  # times the host waited for the device, a stream or an event
    pinned_upload_bytes: int = 0
    pageable_upload_bytes: int = 0
    pinned_download_bytes: int = 0
    pageable_download_bytes: int = 0
    device_copy_bytes: int = 0  # by cudaMemcpy; a copy that gathers, strides or casts is a kernel
    pinnings: int = 0  # allocations of pinned memory
    maps: int = 0  # pieces of physical memory that expandable segments took from the driver
    unmaps: int = 0  # and gave back
    modules: int = 0  # Triton and NVRTC kernels loaded
    communicators: int = 0
    # These two are the present state, which a difference keeps.
    pinned_bytes: int = 0
    contexts: tuple[int, ...] = ()  # the devices on which this process has a CUDA context

    @property
    def launches(self) -> int:
        return self.kernels.total()

    def launches_of(self, part: str) -> int:
        """Launches of the kernels that have `part` in their name."""
        return sum(number for name, number in self.kernels.items() if part in name)

    def __sub__(self, earlier: Self) -> Self:
        tallies = [each.name for each in fields(self) if each.name not in ("pinned_bytes", "contexts")]
        return replace(self, **{name: getattr(self, name) - getattr(earlier, name) for name in tallies})


def counts() -> Counts:
    """Since the start of this process, which must be on the stand-in."""
    read = ctypes.CDLL(None).nullgpu_counts
    read.restype = ctypes.c_char_p
    raw = json.loads(read(), parse_float=lambda text: int(float(text)))
    contexts = tuple(device for device in range(32) if raw["contexts"] >> device & 1)
    return Counts(Counter(raw["kernels"]), Counter(raw["collectives"]), contexts=contexts, **raw["fields"])


def measure(action: Callable[[], object]) -> Counts:
    """What `action()` asks of the stand-in."""
    before = counts()
    action()
    return counts() - before
