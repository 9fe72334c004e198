"""Chooses a rank's device, and refuses to fall back to the CPU on a machine whose GPUs PyTorch cannot use."""

import ctypes
import os
import platform
import re
import warnings
from pathlib import Path

import torch

from trainer.errors import UserError

DEVICE_FILES = Path("/dev")
# A CUDA major version -> PyTorch's wheel for it, and the oldest driver that runs that. 2.14 is the last with CUDA 12.
BUILDS = {12: ("2.14.1+cu126", 525), 13: ("2.16.0+cu132", 580)}
BLACKWELL = 10  # the first compute capability that the cu126 wheels have no kernels for
ON_THE_CPU = 'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'


def usable_gpus() -> int:
    """How many GPUs this process can use. 0 only if it is shown none. This creates no CUDA context."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch's account of the failure goes into the error
        if not (failure := _start_cuda()):
            return torch.cuda.device_count()
        if not _has_gpus():
            return 0
    raise UserError(f"This machine has GPUs, but torch {torch.__version__} cannot use them: {failure}\n{ON_THE_CPU}")


def local_device() -> torch.device:
    """This rank's GPU, or the CPU where there is none."""
    if not (gpus := usable_gpus()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= gpus:
        raise UserError(
            f"This node runs {os.environ.get('LOCAL_WORLD_SIZE', index + 1)} ranks, but has {gpus} visible "
            f"GPU{'s' * (gpus > 1)}. Start one rank for each GPU, as with --nproc-per-node={gpus}, "
            "or check CUDA_VISIBLE_DEVICES."
        )
    _check_kernels(index)
    return torch.device("cuda", index)


def lacks_bf16() -> bool:
    """Whether this rank runs on a CPU without bf16 instructions, where bf16 matmuls take up to 70 times as long."""
    if usable_gpus():
        return False
    claimed = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    # oneDNN also claims them for older AVX-512 processors, where it emulates them.
    return not (claimed and (platform.machine() != "x86_64" or torch.cpu._is_avx512_bf16_supported()))


def _has_gpus() -> bool:
    """Without CUDA's help. The device files tell where NVML fails too, as after a driver update with no reboot."""
    if not torch.cuda._parse_visible_devices():
        return False
    allowed = (os.access(file, os.R_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*"))  # SLURM denies others' GPUs
    return torch.cuda._device_count_nvml() > 0 or any(allowed)


def _start_cuda() -> str | None:
    """Why it does not start. `is_available` would miss an old driver where it is set to ask NVML instead."""
    if not torch.backends.cuda.is_built():
        return f"it was built for the CPU only. {_remedy(_driver_version())}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if not (old := re.search(r"too old \(found version (\d+)\)", str(error))):
            return f"{' '.join(str(error).split())}\nCheck CUDA_VISIBLE_DEVICES, and that `nvidia-smi` works here."
        version = int(old[1])
        return (
            f"it was built for CUDA {torch.version.cuda}, and the driver supports "
            f"CUDA {version // 1000}.{version % 1000 // 10} at most. {_remedy(version)}"
        )
    return None


def _driver_version() -> int:
    """The newest CUDA that the driver supports, as in 12080 for 12.8. 0 if its library is missing."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def _remedy(driver: int) -> str:
    newest = max(BUILDS)
    major = min(driver // 1000, newest)
    update = f"Install NVIDIA's driver {BUILDS[newest][1]} or newer"
    if major not in BUILDS:
        return (
            f"{update}."
            if torch.backends.cuda.is_built()
            else f"{update}, and then a CUDA build:{_install_line(newest)}"
        )
    blackwell = f"\nBlackwell cards need driver {BUILDS[newest][1]} or newer instead." if major < newest else ""
    return f"Install the build that fits the driver:{_install_line(major)}{blackwell}"


def _install_line(major: int) -> str:
    # With the build's name in the version, pip replaces another build of the same release.
    wheel = BUILDS[major][0]
    return f"\n  pip install torch=={wheel} --index-url https://download.pytorch.org/whl/{wheel.partition('+')[2]}"


def _check_kernels(index: int) -> None:
    """CUDA starts on a card that the build has no kernels for, and fails only at the first launch."""
    card, built = torch.cuda.get_device_properties(index), torch.cuda.get_arch_list()
    targets = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built))]
    ours = 10 * card.major + card.minor
    # Binaries run within their major version; PTX is compiled for any later card.
    if targets and not any(n <= ours and (kind == "compute" or n // 10 == card.major) for kind, n in targets):
        major = max(BUILDS) if card.major >= BLACKWELL else min(BUILDS)
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {card.name} (compute capability {card.major}."
            f"{card.minor}). With driver {BUILDS[major][1]} or newer, install:{_install_line(major)}\n{ON_THE_CPU}"
        )
