"""The fast kernels' real host code: FlashAttention-4, the loading of FlashAttention-3, and fla's autotuning."""

import json
import logging
import os
import platform
import site
import subprocess
import sys
from logging.handlers import BufferingHandler

import pytest
import torch

from tests.cuda import flash_extra
from tests.data.hub_server import Handler, Hub
from tests.nullgpu import environment, measure
from tests.nullgpu.calls import call
from trainer.config import load_config
from trainer.distributed.job import World
from trainer.kernels import check
from trainer.kernels.choose import choose_kernels
from trainer.kernels.layout import Layout
from trainer.resources import hub

pytestmark = pytest.mark.usefixtures("nullgpu")

CUDA = torch.device("cuda", 0)
HEADS = check.AttentionShape(heads=32, key_heads=8, dim=128, windowed=False)
DELTA = check.DeltaShape(heads=32, dim=128, key_heads=16, key_dim=128, width=4)
# Each branch's parent and length: a filler, short samples, long ones, and rollouts of one prompt.
FORESTS = [[(-1, 8)], [(-1, 60)] * 30, [(-1, 4096), (-1, 1001)], [(-1, 5000), *[(4999, 100)] * 8]]


def choose(overrides, delta=None):
    """The kernels, and the log's handler."""
    log, handler = logging.getLogger("trainer"), BufferingHandler(100)
    log.setLevel(logging.INFO)
    log.handlers = [handler]
    return choose_kernels(load_config(overrides), World(0, 1, CUDA), HEADS, delta), handler


def train(kernels, shape):
    for branches in FORESTS:
        layout = Layout(check.forest_of(branches), CUDA, kernels)
        inputs = shape.inputs(lambda *size: torch.empty(size, dtype=torch.bfloat16, device=CUDA), layout.size)
        shape.run([x.requires_grad_() for x in inputs], layout.handle).sum().backward()


def flash_4(folder):
    site.addsitedir(folder)
    kernels, _ = choose(["kernels.attention=flash-attn-4"])
    sys.modules["cutlass.cute"].compile = None  # nothing may be compiled after the check
    return measure(lambda: train(kernels, HEADS))


def test_flash_4_compiles_at_start_up_and_then_takes_any_length(monkeypatch):
    folder, runtime = flash_extra.install()
    monkeypatch.setenv("CUTE_DSL_LIBS", str(runtime))
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")  # it asks the driver in a way that the stand-in does not answer
    counts = call(flash_4, folder)
    assert counts.launches_of("FlashAttentionForwardSm90") == len(FORESTS)
    assert counts.launches_of("FlashAttentionBackwardSm90") == len(FORESTS)
    assert counts.syncs == 0


def autotuning():
    from triton.runtime.autotuner import Autotuner

    tuned, prune = [], Autotuner.prune_configs

    def recording(self, kwargs):
        said = logging.getLogger("trainer").handlers[0].buffer[-1].getMessage()
        tuned.append(((self.nargs | kwargs)["T"], said))
        return prune(self, kwargs)

    Autotuner.prune_configs = recording
    kernels, _ = choose([], DELTA)
    at_start = len(tuned)
    train(kernels, DELTA)
    return tuned[:at_start], tuned[at_start:]


def test_fla_is_autotuned_at_start_up_on_long_inputs_after_a_notice():
    at_start, later = call(autotuning)
    rows, notices = zip(*at_start, strict=True)
    assert min(rows) >= 4096
    assert all("autotuning fla-core" in notice for notice in notices)
    assert later == []


class KernelHandler(Handler):
    """Serves FlashAttention-3's branch from the repository org/kernel."""

    def do_GET(self):
        repo, branch = hub.FLASH_3
        self.path = self.path.replace(f"/kernels/{repo}", "/org/kernel").replace(f"revision/{branch}", "revision/main")
        super().do_GET()

    do_HEAD = do_GET


def build(variant, source):
    metadata = {"name": "flash-attn3", "id": "_flash_attn3_test", "version": 1, "license": "BSD-3-Clause"}
    files = {
        "metadata.json": json.dumps(metadata | {"python-depends": [], "backend": {"type": "cuda"}}),
        "__init__.py": "from .flash_attn_interface import *",
        "flash_attn_interface.py": source,
    }
    return {f"build/{variant}-{platform.machine()}-linux/{name}": text.encode() for name, text in files.items()}


WORKING = """
def _flash_attn_forward(q, k, v, **options): return q.clone(), q[:, :, 0].T.float(), None, None
def _flash_attn_backward(*tensors, **options): pass
"""


def chosen_attention(overrides):
    kernels, handler = choose(overrides)
    return kernels.attention, [record.getMessage() for record in handler.buffer]


def test_flash_3_is_prepared_once_and_then_loads_with_no_network(tiny_model, tmp_path, monkeypatch):
    server = Hub()
    server.RequestHandlerClass = KernelHandler
    usable = build("torch-stable-abi29-cu130", WORKING)
    commit = server.push("org/kernel", usable | build("torch-stable-abi29-cu126", "another CUDA"))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    # Its record is all that shows the flash extra to be installed.
    (tmp_path / "flash_attn_4-4.0.dist-info").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    job = [f"model.path={tiny_model('llama')}", "data=demo", "data.limit=2", f"cache.dir={tmp_path}"]

    try:
        command = [sys.executable, "-m", "trainer", "prepare", *job]
        prepared = subprocess.run(command, env=environment(), capture_output=True, text=True)
        assert commit in prepared.stdout, prepared.stderr
        assert sorted(server.downloads) == sorted(usable)
    finally:
        server.stop()
    assert call(chosen_attention, job) == ("flash-attn-3", [])
