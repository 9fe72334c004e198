"""Sets the stand-in up inside the project's virtual environment: a CUDA build of torch, and the libraries under it."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
NATIVE = Path(__file__).parent / "native"
HOME = Path(sys.prefix).resolve() / "nullgpu"
LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")
CUDA = "nvidia/cu13"
REPLACED = [f"{CUDA}/lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")] + [
    "nvidia/nccl/lib/libnccl.so.2"
]


class Unavailable(Exception):
    """This machine cannot run the stand-in. An error in the stand-in's own code is never one of these."""


@dataclass(frozen=True)
class Installation:
    packages: Path  # holds the CUDA build of torch
    libraries: Path


@functools.cache
def install() -> Installation:
    if sys.platform != "linux":
        raise Unavailable("The stand-in GPU needs Linux.")
    if missing := [program for program in ("g++", "nm") if not shutil.which(program)]:
        raise Unavailable(f"The stand-in GPU needs {' and '.join(missing)} on the PATH.")
    torch = metadata.distribution("torch")
    packages, version = Path(str(torch.locate_file(""))), torch.version.partition("+")[0]
    if not _has_cuda_torch(packages):
        packages = _once(HOME / f"torch-{version}", lambda folder: _install_torch(version, folder))
    # Named by their sources, so that checkouts which share one environment do not overwrite each other's.
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(NATIVE.iterdir())])
    name = f"lib-{version}-{hashlib.sha256(sources).hexdigest()[:12]}"
    return Installation(packages, _once(HOME / name, lambda folder: _build(packages, folder)))


def _has_cuda_torch(packages: Path) -> bool:
    return all((packages / name).exists() for name in ["torch/lib/libtorch_cuda.so", *REPLACED])


def _once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """The folder appears whole or not at all, however many processes ask for it."""
    if not folder.exists():
        HOME.mkdir(exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                partial = Path(f"{folder}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                fill(partial)
                partial.rename(folder)
    return folder


def _install_torch(version: str, folder: Path) -> None:
    print(f"Installing the CUDA build of torch {version} (5 GB) in {HOME}.", file=sys.stderr, flush=True)
    # Its dependencies will hide the project's own, so they get the same versions.
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("torch==")]
    (folder / "constraints.txt").write_text("\n".join(pins))
    options = ["--quiet", "--no-compile", "--target", str(folder), "--constraint", str(folder / "constraints.txt")]
    requirement = f"torch==={version}"  # == would accept a +cpu build
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, requirement], capture_output=True, text=True
    )
    if pip.returncode or not _has_cuda_torch(folder):
        raise Unavailable(f"pip gave no CUDA 13 build of torch {version}.\n{pip.stderr[-2000:]}")


def _build(packages: Path, folder: Path) -> None:
    # Triton ships the compiler's headers (crt/), which the runtime's headers include.
    headers = [f"{CUDA}/include", "nvidia/nccl/include", "triton/backends/nvidia/include"]
    flags = ["-std=c++17", "-O1", "-Wall", "-shared", "-fPIC", *(f"-isystem{packages / name}" for name in headers)]

    def link(library: str, sources: list[Path], entry_points: set[str]) -> None:
        """Every entry point that the sources do not define does nothing, and returns success."""
        stubs = folder / f"{library}.c"
        stubs.write_text("".join(f'long {name}() __attribute__((weak, alias("succeed")));\n' for name in entry_points))
        with stubs.open("a") as file:
            file.write("static long succeed() { return 0; }\n")
        _output("g++", "-xc", "-c", "-fPIC", stubs, "-o", f"{stubs}.o")
        _output("g++", *flags, *sources, f"{stubs}.o", f"-Wl,-soname,{library}", "-o", folder / library)

    exported = _output("nm", "-D", "--defined-only", *(packages / name for name in REPLACED))
    cuda = set(re.findall(r" [TW] ((?:cu|__cuda|nccl)\w+)", exported))
    cuda |= set(re.findall(r"\bcu(?!File)[A-Z]\w+", (packages / CUDA / "include/cuda.h").read_text()))
    # torch looks NVML's functions up by name, so they are only strings in its library.
    nvml = re.findall(rb"(?<=\0)nvml\w+(?=\0)", (packages / "torch/lib/libc10_cuda.so").read_bytes())
    link(LIBRARIES[0], [path for path in sorted(NATIVE.glob("*.cpp")) if path.stem != "nvml"], cuda)
    link(LIBRARIES[1], [NATIVE / "nvml.cpp"], {name.decode() for name in nvml})
    (folder / "libcuda.so").symlink_to(LIBRARIES[0])  # Triton links its launchers with -lcuda


def _output(*command: str | os.PathLike[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
