"""How ranks choose their kernels. Threads are the ranks, and the check's outcome on each is given."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from trainer.checkpoint.changes import Changes
from trainer.config import Config, load_config
from trainer.distributed.job import World
from trainer.errors import UserError
from trainer.kernels import choose
from trainer.kernels.check import AttentionShape, DeltaShape
from trainer.kernels.layout import Kernels
from trainer.resources import hub

HEADS, DELTA = AttentionShape(32, 8, 128, False), DeltaShape(32, 128, 16, 128, 4)
AMPERE, ADA, HOPPER, BLACKWELL, RTX_BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)
RANKS = 3


@dataclass(frozen=True)
class Threads(World):
    def gather(self, value):
        values, barrier = self.control
        values[self.rank] = value
        barrier.wait()
        gathered = values.copy()
        barrier.wait()
        return gathered


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(choose.log, "warning", lambda text, *values: said.append(text % values))
    return said


@pytest.fixture
def ranks(monkeypatch):
    """Returns what all ranks chose, or the message that they all raised. `faults`: (kernel, rank) -> the outcome."""

    def run(*overrides, cards=(HOPPER,) * RANKS, extra=True, heads=HEADS, delta=None, faults=None, fetch=str):
        def kernel_error(kernels, shape, device, dtype):
            name = kernels.attention if shape is heads else kernels.delta
            run.checked.add(name)
            outcome = (faults or {}).get((name, device.index), 0.005)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        def rank(number):
            try:
                world = Threads(number, RANKS, torch.device("cuda", number), shared)
                return choose.choose_kernels(config, world, heads, delta)
            except UserError as error:
                return str(error)

        run.checked = set()
        monkeypatch.setattr(choose, "kernel_error", kernel_error)
        monkeypatch.setattr(choose, "autotune", lambda *_: None)
        monkeypatch.setattr(choose.Flash3, "load", lambda folder: None)
        monkeypatch.setattr(hub, "kernel_folder", fetch)
        monkeypatch.setattr(hub, "has_flash_extra", lambda: extra)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cards[device.index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
        config, shared = load_config(list(overrides)), ([None] * RANKS, threading.Barrier(RANKS, timeout=20))
        with ThreadPoolExecutor(RANKS) as pool:
            (outcome,) = set(pool.map(rank, range(RANKS)))
        return outcome

    return run


@pytest.mark.parametrize(
    ("card", "dim", "windowed", "expected"),
    [
        (HOPPER, 64, False, "flash-attn-3"),
        (HOPPER, 256, True, "flash-attn-3"),
        (BLACKWELL, 128, True, "flash-attn-4"),
        (BLACKWELL, 256, False, "flash-attn-4"),
        (BLACKWELL, 256, True, "torch-varlen"),
        (BLACKWELL, 192, False, "torch-varlen"),
        (AMPERE, 128, False, "torch-varlen"),
        (ADA, 128, False, "torch-varlen"),
        (RTX_BLACKWELL, 128, False, "torch-varlen"),
    ],
)
@pytest.mark.parametrize("extra", [True, False])
def test_each_card_gets_its_kernel_and_hears_of_a_missing_extra(ranks, warnings, card, dim, windowed, expected, extra):
    chosen = ranks(cards=[card] * RANKS, extra=extra, heads=AttentionShape(8, 2, dim, windowed))
    assert ranks.checked == {chosen.attention} == {expected if extra else "torch-varlen"}
    assert [choose.INSTALL in warning for warning in warnings] == [True] * (chosen.attention != expected)


def test_a_kernel_that_fails_on_some_ranks_is_used_on_none(ranks, warnings):
    faults = {("flash-attn-3", rank): OSError("no such library") for rank in (0, 2)} | {("flash-attn-4", 1): 0.4}
    assert ranks(faults=faults, delta=DELTA) == Kernels("torch-varlen", "fla-core")
    assert len(warnings) == 2
    assert "flash-attn-3 kernel cannot be used on ranks 0, 2: OSError: no such library." in warnings[0]
    assert "flash-attn-4 kernel cannot be used on rank 1: it is off from its reference by 0.4" in warnings[1]


def test_mixed_cards_use_what_all_of_them_have(ranks, warnings):
    assert ranks(cards=[HOPPER, HOPPER, BLACKWELL]).attention == "flash-attn-4"
    assert ranks.checked == {"flash-attn-4"}
    assert "flash-attn-3 kernel cannot be used on rank 2" in warnings[0]


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize(("operation", "kernel"), [("attention", "torch-varlen"), ("delta", "fla-core")])
def test_the_reference_runs_on_a_gpu_only_when_asked_for(ranks, operation, kernel, precision):
    options = {"extra": False, "delta": DELTA, "faults": {(kernel, 1): math.nan}}
    message = ranks(f"precision={precision}", **options)
    assert f"The {kernel} kernel cannot be used on rank 1: it is off from its reference by nan" in message
    assert f"kernels.{operation}=reference" in message
    chosen = ranks(f"precision={precision}", f"kernels.{operation}=reference", **options)
    assert getattr(chosen, operation) == "reference"


def test_a_named_kernel_is_used_or_refused(ranks, warnings):
    assert ranks("kernels.attention=torch-varlen", extra=False).attention == "torch-varlen"
    assert ranks("kernels.attention=flash-attn-3", extra=False).attention == "flash-attn-3"
    assert choose.INSTALL in ranks("kernels.attention=flash-attn-4", extra=False)
    assert "does not serve heads of size 128" in ranks("kernels.attention=flash-attn-3", cards=[AMPERE] * RANKS)
    assert "set kernels.attention=auto" in ranks("kernels.attention=flash-attn-4", faults={("flash-attn-4", 2): 0.1})
    assert not warnings


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_full_gpu_is_not_blamed_on_the_kernel(ranks, warnings, error):
    assert ranks(faults={("flash-attn-3", 2): error}).startswith("Rank 2's GPU ran out of memory")
    assert (ranks.checked, warnings) == ({"flash-attn-3"}, [])


def test_a_gpu_kernel_is_refused_on_a_cpu_and_in_fp32():
    cpu = World(0, 1, torch.device("cpu"))
    assert choose.choose_kernels(load_config(["kernels.attention=reference"]), cpu, HEADS, DELTA) == Kernels()
    with pytest.raises(UserError, match=r"kernels\.delta=fla-core needs a GPU"):
        choose.choose_kernels(load_config(["kernels.delta=fla-core"]), cpu, HEADS, DELTA)
    with pytest.raises(UserError, match=r"kernels\.attention=torch-varlen computes in 16 bits"):
        load_config(["precision=fp32", "kernels.attention=torch-varlen"])


def test_a_run_stored_without_kernel_keys_resumes_with_any_kernel():
    stored = Config().recorded()
    del stored["kernels"]
    changes = Changes(Config.model_validate(stored), load_config(["kernels.attention=reference"]))
    assert changes.within("kernels") and not changes.forbidden()


@pytest.mark.parametrize(
    ("extra", "override", "allowed"),
    [
        (False, "kernels.attention=auto", False),
        (False, "kernels.attention=flash-attn-3", True),
        (True, "kernels.attention=auto", True),
        (True, "kernels.attention=flash-attn-4", False),
        (True, "precision=fp32", False),
    ],
)
def test_code_from_the_hub_needs_the_extra_or_the_kernel_s_name(extra, override, allowed, monkeypatch):
    monkeypatch.setattr(hub, "has_flash_extra", lambda: extra)
    assert (hub.kernel_repo(load_config([override])) is not None) == allowed


def test_flash_3_that_was_never_fetched_is_passed_over_offline(ranks, warnings, monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "_reachable", lambda: False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert ranks(f"cache.dir={tmp_path}", fetch=hub.kernel_folder).attention == "flash-attn-4"
    assert "the hub cannot be reached. Run `trainer prepare`" in warnings[0]
