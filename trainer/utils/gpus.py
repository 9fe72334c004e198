"""Data-sheet figures of common GPUs, and estimates for the others. For utilisation and for the planner."""

import re
from dataclasses import dataclass, replace
from typing import Any

MIB, GIB = 2**20, 2**30
PCIE4, PCIE5 = 32e9, 64e9  # bytes/s in one direction, over 16 lanes


@dataclass(frozen=True)
class Gpu:
    key: str
    pattern: str  # matches the driver's device name
    memory_bytes: int  # the total that nvidia-smi shows
    flops: float  # dense bf16 FLOP/s with fp32 accumulation
    memory_bandwidth: float  # bytes/s
    interconnect_bandwidth: float  # bytes/s in one direction to peers in a node: NVLink, else PCIe


# An NVLink bridge is optional on a PCIe card and joins only a few of them, so it is not counted.
GPUS = {
    gpu.key: gpu
    for gpu in (
        Gpu("h100", r"\bH100\b(?!.*(PCIe|NVL))", 81_559 * MIB, 989e12, 3.35e12, 450e9),
        Gpu("h100-pcie", r"\bH100\b.*PCIe", 81_559 * MIB, 756e12, 2e12, PCIE5),
        Gpu("h100-nvl", r"\bH100\b.*NVL", 95_830 * MIB, 835e12, 3.9e12, PCIE5),
        Gpu("h200", r"\bH200\b(?!.*NVL)", 143_771 * MIB, 989e12, 4.8e12, 450e9),
        Gpu("h200-nvl", r"\bH200\b.*NVL", 143_771 * MIB, 835e12, 4.8e12, PCIE5),
        Gpu("gh200", r"\bGH200 (120|480)GB", 97_871 * MIB, 989e12, 4e12, 150e9),
        Gpu("h800", r"\bH800\b(?!.*(PCIe|NVL))", 81_559 * MIB, 989e12, 3.35e12, 200e9),
        Gpu("h20", r"\bH20$", 97_871 * MIB, 148e12, 4e12, 450e9),
        Gpu("b200", r"\bB200\b", 183_359 * MIB, 2250e12, 7.7e12, 900e9),
        Gpu("gb200", r"\bGB200\b", 189_471 * MIB, 2500e12, 8e12, 900e9),
        Gpu("b300", r"\bB300\b", 275_040 * MIB, 2250e12, 7.7e12, 900e9),
        Gpu("a100-80", r"\bA100\b.*SXM.*80GB", 81_920 * MIB, 312e12, 2.039e12, 300e9),
        Gpu("a100-40", r"\bA100\b.*SXM.*40GB", 40_960 * MIB, 312e12, 1.555e12, 300e9),
        Gpu("a100-80-pcie", r"\bA100\b(?=.*PCIe).*80GB", 81_920 * MIB, 312e12, 1.935e12, PCIE4),
        Gpu("a100-40-pcie", r"\bA100\b(?=.*PCIe).*40GB", 40_960 * MIB, 312e12, 1.555e12, PCIE4),
        Gpu("rtxpro6000", r"\bRTX PRO 6000 Blackwell (Server|Workstation)", 97_887 * MIB, 504e12, 1.6e12, PCIE5),
        Gpu("rtx6000ada", r"\bRTX 6000 Ada\b", 49_140 * MIB, 364e12, 960e9, PCIE4),
        Gpu("l40s", r"\bL40S\b", 46_068 * MIB, 362e12, 864e9, PCIE4),
        Gpu("l40", r"\bL40\b", 46_068 * MIB, 181e12, 864e9, PCIE4),
        Gpu("a6000", r"\bRTX A6000\b", 49_140 * MIB, 155e12, 768e9, PCIE4),
        Gpu("a40", r"\bA40\b", 46_068 * MIB, 150e12, 696e9, PCIE4),
        Gpu("rtx5090", r"\bRTX 5090$", 32_607 * MIB, 210e12, 1.792e12, PCIE5),
        Gpu("rtx4090", r"\bRTX 4090$", 24_564 * MIB, 165e12, 1.008e12, PCIE4),
        Gpu("rtx3090", r"\bRTX 3090$", 24_576 * MIB, 71e12, 936e9, PCIE4),
        Gpu("a10", r"\bA10\b", 23_028 * MIB, 125e12, 600e9, PCIE4),
        Gpu("a10g", r"\bA10G\b", 23_028 * MIB, 70e12, 600e9, PCIE4),
        Gpu("l4", r"\bL4\b", 23_034 * MIB, 121e12, 300e9, PCIE4),
    )
}

# From this compute capability on: an SM's bf16 FLOPs a clock cycle, PCIe's bandwidth, and NVLink's on an SXM module.
GENERATIONS = {
    (0, 0): (128, PCIE4 / 2, 150e9),  # tensor cores with no bf16
    (8, 0): (2048, PCIE4, 200e9),
    (8, 6): (1024, PCIE4, PCIE4),
    (9, 0): (4096, PCIE5, 200e9),
    (10, 0): (8192, PCIE5, 900e9),
    (12, 0): (1024, PCIE5, PCIE5),
}


def gpu_by_name(device_name: str) -> Gpu | None:
    """The GPU that the driver calls `device_name`. None for an unlisted one, and for a MIG slice."""
    if "MIG" in device_name:
        return None
    return next((gpu for gpu in GPUS.values() if re.search(gpu.pattern, device_name, re.IGNORECASE)), None)


def gpu_by_properties(card: Any) -> Gpu:
    """From `torch.cuda.get_device_properties`: the table's row, or else an estimate."""
    if listed := gpu_by_name(card.name):
        return listed
    per_cycle, pcie, nvlink = GENERATIONS[max(each for each in GENERATIONS if each <= (card.major, card.minor))]
    if "GeForce" in card.name and card.major >= 8:  # these accumulate in fp32 at half the rate
        per_cycle //= 2
    return Gpu(
        key=card.name,
        pattern="",
        memory_bytes=card.total_memory,
        flops=card.multi_processor_count * per_cycle * card.clock_rate * 1e3,  # clocks are in kHz
        memory_bandwidth=2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8,  # two transfers a cycle
        interconnect_bandwidth=nvlink if "SXM" in card.name and "MIG" not in card.name else pcie,
    )


def nearest_pcie_gpu(memory_bytes: int) -> Gpu:
    cards = [gpu for gpu in GPUS.values() if gpu.interconnect_bandwidth <= PCIE5]
    return min(cards, key=lambda gpu: abs(gpu.memory_bytes - memory_bytes))


def gpu_by_size(key: str, memory_bytes: int) -> Gpu:
    """A size says nothing of NVLink, so none is assumed."""
    return replace(nearest_pcie_gpu(memory_bytes), key=key, memory_bytes=memory_bytes)
