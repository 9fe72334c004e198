"""The machine that is imitated, and the environment that puts a process on it."""

import os
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tests.nullgpu.install import HOME, LIBRARIES, ROOT, install


@dataclass(frozen=True)
class Card:
    """native/card.h reads each field from NULLGPU_<FIELD>."""

    name: str
    sm: int  # the compute capability: 90 is 9.0
    memory_mib: int  # what CUDA can use, which is a little less than nvidia-smi shows
    processors: int
    threads: int  # for each processor
    shared_kib: int  # for each block
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int
    nvlinks: int
    driver: str = "580.95.05"


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 81_090, 132, 2048, 227, 50, 1980, 2619, 5120, 18),
    "h100-pcie": Card("NVIDIA H100 PCIe", 90, 81_090, 114, 2048, 227, 50, 1755, 1593, 5120, 0),
    "a100": Card("NVIDIA A100-SXM4-80GB", 80, 81_090, 108, 2048, 163, 40, 1410, 1593, 5120, 12),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", 89, 24_080, 128, 1536, 99, 72, 2520, 10_501, 384, 0),
    "b200": Card("NVIDIA B200", 100, 182_630, 148, 2048, 227, 126, 1965, 3996, 7680, 18),
}
# The first driver series that runs each CUDA release, which is written as the driver API writes it.
CUDA_OF_DRIVER = {
    450: 11_000,
    470: 11_040,
    520: 11_080,
    525: 12_000,
    535: 12_020,
    550: 12_040,
    560: 12_060,
    570: 12_080,
    575: 12_090,
    580: 13_000,
}


def environment(card: str = "h100", count: int = 1, all_configs: bool = False, **changes: Any) -> dict[str, str]:
    """This process's environment, changed so that a Python started in it, and its children, see `count` cards.

    `changes` are fields of `Card`, such as `name`, `memory_mib` or `driver`. `all_configs` keeps Triton's autotuning.
    """
    installed, chosen = install(), replace(CARDS[card], **changes)
    series = int(chosen.driver.partition(".")[0])
    settings = asdict(chosen) | {
        "count": count,
        "driver_cuda": max(cuda for first, cuda in CUDA_OF_DRIVER.items() if first <= series),
        "all_configs": int(all_configs),
    }
    # torch is installed without bytecode, and compiling it at every import would take longer than most tests.
    dropped = ["CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE"]
    dropped.append("PYTORCH_NVML_BASED_CUDA_CHECK")  # importing DeepSpeed sets it, and it hides an old driver
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}

    def ahead_of(variable: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), inherited.get(variable)]))

    # The project's own packages are on the path already, and there they come after the standard library.
    torch = [installed.packages] if installed.packages.is_relative_to(HOME) else []
    return {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **inherited,
        **{f"NULLGPU_{name.upper()}": str(value) for name, value in settings.items()},
        "LD_PRELOAD": os.pathsep.join(str(installed.libraries / name) for name in LIBRARIES),
        "PYTHONPATH": ahead_of("PYTHONPATH", Path(__file__).parent / "startup", ROOT, *torch),
        "PATH": ahead_of("PATH", Path(sys.executable).parent),  # DeepSpeed looks for ninja there
        "TRITON_LIBCUDA_PATH": str(installed.libraries),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # each worker would import torch again
        # Nothing that was tuned here may reach a cache that a real GPU reads.
        "TRITON_HOME": str(HOME / "cache"),
        "TRITON_CACHE_DIR": str(HOME / "cache/triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(HOME / "cache/inductor"),
        "TORCH_EXTENSIONS_DIR": str(HOME / "cache/extensions"),
        "PYTORCH_KERNEL_CACHE_PATH": str(HOME / "cache"),
        "FLA_CACHE_RESULTS": "0",
    }
