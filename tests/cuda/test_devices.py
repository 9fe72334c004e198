"""GPUs that are there and cannot be used."""

import os
import subprocess
import sys

import pytest
import torch

from tests.nullgpu import environment
from trainer.distributed import devices
from trainer.errors import UserError

pytestmark = pytest.mark.usefixtures("nullgpu")
CHOOSE = "from trainer.distributed.devices import local_device; print(local_device())"
RELEASE = torch.__version__.partition("+")[0]


def output(*arguments, env):
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


def install_line(build):
    release = "2.14.1" if build == "cu126" else RELEASE  # later releases have no CUDA 12 build
    return f"\n  pip install torch=={release}+{build} --index-url https://download.pytorch.org/whl/{build}\n"


@pytest.mark.parametrize(
    ("command", "variables"), [("train", {}), ("eval", {"RANK": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"})]
)
def test_an_old_driver_is_refused_before_anything_is_read(tmp_path, command, variables):
    absent = [f"model.path={tmp_path}/model", f"data.path={tmp_path}/rows.jsonl", f"run.dir={tmp_path}/run"]
    code, text = output("-m", "trainer", command, *absent, env=environment(count=2, driver="570.86.15") | variables)
    assert code == 1 and text.startswith("error: This machine has GPUs"), text
    assert "the driver supports CUDA 12.8 at most" in text and install_line("cu126") in text
    assert not list(tmp_path.iterdir())


def test_a_driver_that_no_build_fits_must_be_updated():
    code, text = output("-c", CHOOSE, env=environment(driver="470.57.02"))
    assert code and "Install NVIDIA's driver 580 or newer." in text and "pip install" not in text


def test_hiding_the_gpus_asks_for_the_cpu():
    assert output("-c", CHOOSE, env=environment(driver="570.86.15") | {"CUDA_VISIBLE_DEVICES": ""}) == (0, "cpu\n")


def test_a_cpu_build_is_refused():
    as_cpu_build = "import torch; torch.backends.cuda.is_built = lambda: False"
    own_torch = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    code, text = output("-c", f"{as_cpu_build}; {CHOOSE}", env=environment() | own_torch)
    assert code and "built for the CPU only" in text and install_line("cu132") in text


def test_a_card_that_the_build_has_no_kernels_for_is_refused():
    code, text = output("-c", CHOOSE, env=environment(name="Tesla V100", sm=70))
    assert code and "no kernels for the Tesla V100" in text and install_line("cu126") in text


def test_more_ranks_than_gpus_are_refused():
    code, text = output("-c", CHOOSE, env=environment(count=2) | {"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"})
    assert code and "runs 4 ranks, but has 2 visible GPUs" in text


def test_device_files_tell_where_the_drivers_library_does_not(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: -1)
    (tmp_path / "nvidiactl").touch()
    assert devices.usable_gpus() == 0
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match="This machine has GPUs"):
        devices.usable_gpus()
