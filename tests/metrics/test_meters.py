import gzip
import json
import mmap
import sys

import pytest
import torch

from tests.metrics.made_up import config_for
from trainer.metrics import RankStats
from trainer.training.meters import MemoryMeter, profiled
from trainer.utils.gpus import GPUS, gpu_by_name

SIZE = 200 * 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the high-water mark")
def test_host_memory_is_the_peak_since_the_last_reading():
    meter = MemoryMeter(torch.device("cpu"))
    mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()  # malloc might reuse pages that it has kept
    busy, idle = RankStats(**meter.read()), RankStats(**meter.read())
    assert busy.host_rss - idle.host_rss == pytest.approx(SIZE, rel=0.1)
    assert busy.allocated is busy.active is busy.reserved is None


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_device_memory_is_the_allocators_peak():
    meter = MemoryMeter(torch.device("cuda", 0))
    torch.ones(SIZE, dtype=torch.uint8, device="cuda")
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    busy, idle = meter.read(), meter.read()
    assert (busy["allocated"], busy["reserved"]) == (allocated, reserved)
    assert allocated <= busy["active"] <= reserved
    assert busy["allocated"] - idle["allocated"] >= SIZE


def test_only_the_chosen_steps_and_ranks_are_traced(tmp_path, monkeypatch):
    config = config_for(tmp_path, profile={"steps": [2]})
    for rank, number in [("0", 1), ("0", 2), ("1", 2)]:
        monkeypatch.setenv("RANK", rank)
        with profiled(config, number, torch.device("cpu")):
            torch.ones(4, 4) @ torch.ones(4, 4)
    (trace,) = (tmp_path / "profile").iterdir()
    assert trace.name == "step-2-rank0.json.gz"
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert "aten::mm" in {event.get("name") for event in events}


def test_gpus_are_found_by_key_and_by_the_drivers_name():
    names = {
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H200": "h200",
        "NVIDIA B200": "b200",
        "NVIDIA A100-SXM4-80GB": "a100-80",
        "NVIDIA A100-SXM4-40GB": "a100-40",
        "NVIDIA A100-PCIE-40GB": "a100-40-pcie",
        "NVIDIA A100 80GB PCIe": "a100-80-pcie",
        "NVIDIA H100 PCIe": "h100-pcie",
        "NVIDIA H100 NVL": "h100-nvl",
        "NVIDIA H200 NVL": "h200-nvl",
        "NVIDIA GH200 480GB": "gh200",
        "NVIDIA H800": "h800",
        "NVIDIA H20": "h20",
        "NVIDIA GB200": "gb200",
        "NVIDIA B300 SXM6 AC": "b300",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": "rtxpro6000",
        "NVIDIA RTX 6000 Ada Generation": "rtx6000ada",
        "NVIDIA L40": "l40",
        "NVIDIA A40": "a40",
        "NVIDIA A10": "a10",
        "NVIDIA A10G": "a10g",
        "NVIDIA GeForce RTX 5090": "rtx5090",
        "NVIDIA GeForce RTX 3090": "rtx3090",
        "NVIDIA L40S": "l40s",
        "NVIDIA L4": "l4",
        "NVIDIA RTX A6000": "a6000",
        "NVIDIA GeForce RTX 4090": "rtx4090",
    }
    assert all(gpu_by_name(name) is GPUS[key] for name, key in names.items())
    others = [
        "NVIDIA H800 PCIe",
        "NVIDIA RTX A4000",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA H200 MIG 1g.18gb",
    ]
    assert not any(map(gpu_by_name, others))
