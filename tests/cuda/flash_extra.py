"""Installs the real FlashAttention-4 for the stand-in, apart from the packages that the other tests see."""

import hashlib
import subprocess
import sys

from tests.nullgpu.install import HOME, ROOT, _once

PINS = (ROOT / "constraints.txt").read_text().partition("# The flash extra")[2].splitlines()[1:]
# The stand-in counts launches by name, and has no kernel libraries.
LIBRARY_LOADING = """
int cudaLibraryLoadData(void** library) { *library = library; return 0; }
void __cudaRegisterFunction(void*, char* stub, char*, char* name);
int cudaLibraryGetKernel(char** kernel, void* library, const char* name) {
  *kernel = __builtin_strdup(name);
  __cudaRegisterFunction(0, *kernel, 0, *kernel);
  return 0;
}
"""


def install():
    """The folder to pass to `site.addsitedir`, and the value for CUTE_DSL_LIBS."""
    folder = _once(HOME / f"flash-{hashlib.sha256(repr([PINS, LIBRARY_LOADING]).encode()).hexdigest()[:12]}", _fill)
    return folder, folder / "libcute_dsl_runtime.so"


def _fill(folder):
    pins = [pin for pin in PINS if "cu12" not in pin]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--target", folder]
    subprocess.run([*pip, *pins], check=True)
    # The compiler's shared runtime has its own copy of cudart inside. Its static one calls the stand-in's.
    archive = folder / "nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a"
    sources = ["-xc", "-", "-xnone", "-Wl,-Bsymbolic,--whole-archive", archive, "-Wl,--no-whole-archive"]
    link = ["g++", "-shared", "-fPIC", *sources, "-o", folder / "libcute_dsl_runtime.so"]
    subprocess.run(link, input=LIBRARY_LOADING, text=True, check=True)
