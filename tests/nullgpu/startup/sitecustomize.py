"""Adapts the libraries to a GPU that computes nothing. Python imports this file in every process on the stand-in.

Each hook runs when its library is first imported. Importing torch from here would hide a command that sets its
environment too late.
"""

import atexit
import os
import pickle
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def without_cudnn(torch):
    """cuDNN has no stand-in."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def first_triton_config(autotuner):
    """All configurations take the same time here, and compiling fla's alone takes minutes."""
    prune = autotuner.Autotuner.prune_configs
    autotuner.Autotuner.prune_configs = lambda self, kwargs: prune(self, kwargs)[:1]


def without_read_back(coordinator):
    """ZeRO-3 compares the ranks' module order through device memory, which reads as zeros."""
    coordinator.assert_ints_same_as_other_ranks = lambda ints: None


HOOKS = {"torch": without_cudnn, "deepspeed.runtime.zero.partitioned_param_coordinator": without_read_back}
if os.environ["NULLGPU_ALL_CONFIGS"] == "0":
    HOOKS["triton.runtime.autotuner"] = first_triton_config


class AfterImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in HOOKS or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            HOOKS[name](module)

        spec.loader.exec_module = execute_and_hook
        return spec


def report(folder):
    """Lets a test see the counts of a command that knows nothing of the stand-in."""
    from tests.nullgpu import counts

    if (total := counts()).contexts:
        Path(folder, f"{os.environ.get('RANK', 'launcher')}-{os.getpid()}.pickle").write_bytes(pickle.dumps(total))


sys.meta_path.insert(0, AfterImport)
if "NULLGPU_REPORTS" in os.environ:
    atexit.register(report, os.environ["NULLGPU_REPORTS"])
