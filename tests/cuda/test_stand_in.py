"""The stand-in itself: other tests and bench/ trust its counts."""

import ctypes
import subprocess
import sys

import pytest
import torch

from tests.nullgpu import counts, measure
from tests.nullgpu.calls import Cases

M, K, N, BATCH = 48, 32, 80, 3
FLOPS = 2 * M * K * N
MIB = 2**20


def empty(*size, dtype=torch.bfloat16):
    return torch.empty(size, dtype=dtype, device="cuda")


def fp8_matmul():
    a, b, scale = empty(M, K, dtype=torch.float8_e5m2), empty(N, K, dtype=torch.float8_e4m3fn), empty().float()
    torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def on_device(size):
    return empty(size, dtype=torch.uint8)


# name -> (action, the counts that it must give)
ACTIONS = {
    "mm": (lambda: empty(M, K) @ empty(K, N), {"matmul_flops": FLOPS, "fp8_flops": 0, "launches": 1}),
    "mm in fp32": (lambda: empty(M, K).float() @ empty(K, N).float(), {"matmul_flops": FLOPS}),
    "mm into fp32": (lambda: torch.mm(empty(M, K), empty(K, N), torch.float32), {"matmul_flops": FLOPS}),
    "bias": (lambda: torch.addmm(empty(N), empty(M, K), empty(N, K).T), {"matmul_flops": FLOPS, "launches": 1}),
    "bias, transposed": (lambda: torch.addmm(empty(N), empty(K, M).T, empty(K, N)), {"matmul_flops": FLOPS}),
    "bmm": (lambda: empty(BATCH, M, K) @ empty(BATCH, K, N), {"matmul_flops": BATCH * FLOPS}),
    "bmm in fp32": (lambda: empty(BATCH, M, K).float() @ empty(BATCH, K, N).float(), {"matmul_flops": BATCH * FLOPS}),
    "mv": (lambda: empty(M, K).float() @ empty(K).float(), {"matmul_flops": 2 * M * K}),
    "fp8": (fp8_matmul, {"matmul_flops": FLOPS, "fp8_flops": FLOPS}),
    "clone": (lambda: on_device(MIB).clone(), {"device_copy_bytes": MIB, "launches": 1, "syncs": 0}),
    "pageable upload": (lambda: torch.ones(5).cuda(), {"pageable_upload_bytes": 20, "syncs": 1}),
    "pinned upload": (lambda: pinned(MIB).cuda(non_blocking=True), {"pinned_upload_bytes": MIB, "syncs": 0}),
    "pageable download": (lambda: on_device(7).cpu(), {"pageable_download_bytes": 7, "syncs": 1}),
    "pinned download": (lambda: pinned(MIB).copy_(on_device(MIB), True), {"pinned_download_bytes": MIB, "syncs": 0}),
}


def kernel_names():
    return measure(lambda: (empty(8).sigmoid(), empty(8).sigmoid(), empty(8).tanh()))


def pinned_growth():
    before = counts().pinned_bytes
    pinned(33 * MIB)
    return counts().pinned_bytes - before


def largest_download():
    buffer = pinned(3 * MIB).fill_(1)
    buffer[5:-5].copy_(on_device(3 * MIB - 10))
    return int(buffer.sum())


def too_large():
    held = on_device(15_000 * MIB)
    with pytest.raises(torch.OutOfMemoryError) as error:
        on_device(len(held))
    return str(error.value)


def identity():
    before = counts().contexts
    torch.empty(1, device="cuda:1")
    card = torch.cuda.get_device_properties()
    return card.name, card.major, card.total_memory // MIB, torch.cuda.device_count(), before, counts().contexts


def run(case):
    return case() if callable(case) else measure(ACTIONS[case][0])


@pytest.fixture(scope="module")
def results(nullgpu):
    cases = [*ACTIONS, kernel_names, pinned_growth, largest_download, too_large, identity]
    return Cases(run, cases, count=3, name="Unlisted", memory_mib=20_000)


@pytest.mark.parametrize("name", ACTIONS)
def test_an_operation_is_counted_exactly(results, name):
    expected = ACTIONS[name][1]
    assert {field: getattr(results[name], field) for field in expected} == expected


def test_launches_are_counted_by_readable_name(results):
    counted = results[kernel_names]
    assert (counted.launches_of("at::native::sigmoid"), counted.launches_of("tanh"), counted.launches) == (2, 1, 3)


def test_pinned_memory_shows_the_allocators_rounding(results):
    assert results[pinned_growth] == 64 * MIB


def test_a_download_zeroes_its_target_and_no_more(results):
    assert results[largest_download] == 10


def test_the_card_runs_out_of_memory(results):
    assert "total capacity of 19.53 GiB" in results[too_large]


def test_the_card_is_as_described_and_contexts_follow_use(results):
    assert results[identity] == ("Unlisted", 9, 20_000, 3, (0,), (0, 1))


def describe_driver():
    version, cuda, nvml = ctypes.create_string_buffer(80), ctypes.c_int(), ctypes.CDLL("libnvidia-ml.so.1")
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(cuda))
    print(torch.cuda.device_count(), torch.cuda.is_available(), version.value.decode(), cuda.value)


def test_an_old_driver_shows_cards_that_torch_cannot_use(nullgpu):
    command = [sys.executable, "-m", "tests.nullgpu", "--count", "8", "--driver=570.86.15"]
    code = f"from {__name__} import describe_driver; describe_driver()"
    done = subprocess.run([*command, "-c", code], capture_output=True, text=True)
    assert done.stdout == "8 False 570.86.15 12080\n", done.stderr
