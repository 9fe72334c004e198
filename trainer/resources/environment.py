"""Keeps libraries' caches off a small home quota, and compiled code on the node. Turns telemetry off."""

import ctypes
import logging
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from trainer.config import Config
from trainer.resources.node_cache import node_cache

log = logging.getLogger(__name__)

CHOSEN = "ESPALIER_COMPILE_CACHE"  # tells a child process or a job which variables were set here, not by the user
# variable -> its folder inside the node's cache
COMPILE_CACHES = {
    "TRITON_HOME": "triton",  # DeepSpeed's autotuner keeps its tables here too
    "TRITON_CACHE_DIR": "triton/cache",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",  # DeepSpeed builds its operators here
    "PYTORCH_KERNEL_CACHE_PATH": "torch-kernels",
    "CUDA_CACHE_PATH": "cuda",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUTE_DSL_CACHE_DIR": "cute",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention",
}
# variable -> its folder inside `cache.dir`
CACHES = {
    "TORCH_HOME": "torch",
    "MPLCONFIGDIR": "matplotlib",
    "WANDB_CACHE_DIR": "wandb/cache",
    "WANDB_DATA_DIR": "wandb/data",
}
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_ERROR_REPORTING": "false",
}


def configure(config: Config) -> None:
    """Best called before torch is imported. A variable that the user set is left alone."""
    values = NO_TELEMETRY | {name: str(config.cache_dir / folder) for name, folder in CACHES.items()}
    values |= _compile_caches(config)
    if config.cache.dir and "HF_HOME" not in os.environ:
        values["HF_HOME"] = str(config.cache_dir / "huggingface")
        # Models and data sets move to cache.dir; a login stays where `hf auth login` wrote it.
        token = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "huggingface/token"
        if os.path.exists(token):
            values["HF_TOKEN_PATH"] = str(token)
    # A CPU's matrix library keeps the code for the last 1,024 sizes by default, which comes to a gigabyte.
    values["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = values["LRU_CACHE_CAPACITY"] = "256"
    values["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] = "1"  # else FlashAttention-4 compiles at every start
    values["TRITON_DEFAULT_FP_FUSION"] = "1"  # Triton 3.9's default, which it warns will change
    if "LOCAL_WORLD_SIZE" in os.environ:  # each rank would start a compile worker for every core of the node
        values["TORCHINDUCTOR_COMPILE_THREADS"] = str(min(cores_per_rank(), 32))
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        values["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # no two micro-batches have the same size
    for name, value in values.items():
        os.environ.setdefault(name, value)


def _compile_caches(config: Config) -> dict[str, str]:
    """A folder that was chosen on another node has not been checked on this one, so its variables are dropped."""
    inherited, root = os.environ.pop(CHOSEN, None), node_cache() or config.cache_dir
    for name, folder in COMPILE_CACHES.items():
        if inherited and os.environ.get(name) == f"{inherited}/{folder}":
            del os.environ[name]
    inductor = sys.modules.get("torch._inductor.runtime.cache_dir_utils")
    if inductor and os.environ.get("TORCHINDUCTOR_CACHE_DIR") == inductor.default_cache_dir():
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]  # it exports its own default when it is imported
    if root == config.cache_dir and inherited != str(root) and os.environ.get("LOCAL_RANK", "0") == "0":
        log.warning(
            "Compiled code is kept in %s, where nodes may race for it: no temporary folder is local, executable "
            "and safe from other users. Set TMPDIR to a folder of your own on the node's disk.",
            root,
        )
    return {CHOSEN: str(root)} | {name: f"{root}/{folder}" for name, folder in COMPILE_CACHES.items()}


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota; the file says "max" where there is none
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, quota // period)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def reuse_freed_memory() -> None:
    """For training on a CPU: keep a micro-batch's freed memory for the next, which would page it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that glibc accepts
