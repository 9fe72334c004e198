"""Data-sheet figures of common GPUs, for utilisation and for the planner."""

import re
from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Gpu:
    key: str
    pattern: str  # matches the driver's device name
    memory_bytes: int  # the total that nvidia-smi shows
    flops: float  # dense bf16 FLOP/s with fp32 accumulation
    memory_bandwidth: float  # bytes/s
    interconnect_bandwidth: float  # bytes/s in one direction to peers in a node: NVLink, else PCIe


# The PCIe and NVL cards of the H100 and H200 are slower than these SXM parts, so they do not match.
GPUS = {
    gpu.key: gpu
    for gpu in (
        Gpu("h100", r"\bH100\b(?!.*(PCIe|NVL))", 81_559 * MIB, 989e12, 3.35e12, 450e9),
        Gpu("h200", r"\bH200\b(?!.*NVL)", 143_771 * MIB, 989e12, 4.8e12, 450e9),
        Gpu("b200", r"\bB200\b", 183_359 * MIB, 2250e12, 7.7e12, 900e9),
        Gpu("a100-80", r"\bA100\b.*80GB", 81_920 * MIB, 312e12, 2.039e12, 300e9),
        Gpu("a100-40", r"\bA100\b.*40GB", 40_960 * MIB, 312e12, 1.555e12, 300e9),
        Gpu("l40s", r"\bL40S\b", 46_068 * MIB, 362e12, 864e9, 32e9),
        Gpu("a6000", r"\bRTX A6000\b", 49_140 * MIB, 155e12, 768e9, 32e9),
        Gpu("rtx4090", r"\bRTX 4090$", 24_564 * MIB, 165e12, 1.008e12, 32e9),
        Gpu("l4", r"\bL4\b", 23_034 * MIB, 121e12, 300e9, 32e9),
    )
}


def gpu_by_name(device_name: str) -> Gpu | None:
    """The GPU that the driver calls `device_name`. None for an unlisted one, and for a MIG slice."""
    if "MIG" in device_name:
        return None
    return next((gpu for gpu in GPUS.values() if re.search(gpu.pattern, device_name)), None)
