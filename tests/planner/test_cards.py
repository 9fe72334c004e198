from types import SimpleNamespace

import pytest

from trainer.utils.gpus import GPUS, gpu_by_properties


def card(name, capability, processors, mhz, memory_mhz, bus):
    return SimpleNamespace(
        name=name,
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=processors,
        clock_rate=1000 * mhz,
        memory_clock_rate=1000 * memory_mhz,
        memory_bus_width=bus,
        total_memory=2**34,
    )


@pytest.mark.parametrize(
    ("key", "properties"),
    [
        ("a100-80-pcie", ("Unlisted", 80, 108, 1410, 1512, 5120)),
        ("a6000", ("Unlisted", 86, 84, 1800, 8001, 384)),
        ("l40s", ("Unlisted", 89, 142, 2520, 9001, 384)),
        ("rtx4090", ("Unlisted GeForce", 89, 128, 2520, 10_501, 384)),
        ("h100-pcie", ("Unlisted", 90, 114, 1755, 1593, 5120)),
        ("b200", ("Unlisted SXM", 100, 148, 1965, 3996, 7680)),
        ("rtx5090", ("Unlisted GeForce", 120, 170, 2407, 14_001, 512)),
    ],
)
def test_an_estimate_from_properties_comes_near_the_data_sheet(key, properties):
    estimate, listed = gpu_by_properties(card(*properties)), GPUS[key]
    assert estimate.key == properties[0]
    assert estimate.flops == pytest.approx(listed.flops, rel=0.1)  # data sheets assume less than the highest clock
    assert estimate.memory_bandwidth == pytest.approx(listed.memory_bandwidth, rel=0.03)
    assert estimate.interconnect_bandwidth == listed.interconnect_bandwidth


def test_a_mig_slice_gets_its_share_and_no_nvlink():
    estimate = gpu_by_properties(card("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 80, 14, 1410, 1593, 640))
    assert estimate.flops == pytest.approx(GPUS["a100-80"].flops * 14 / 108, rel=0.01)
    assert estimate.interconnect_bandwidth == GPUS["a100-80-pcie"].interconnect_bandwidth
