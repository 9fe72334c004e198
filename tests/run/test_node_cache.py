import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from trainer.config import Config
from trainer.resources import environment, node_cache

NAME = f"espalier-{os.getuid()}"


@pytest.fixture
def tmp(tmp_path, monkeypatch):
    """The node's only temporary folder, open to all as /tmp is. The process has no variables."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    folder.chmod(0o1777)
    monkeypatch.setattr(node_cache, "TEMPORARY", [str(folder)])
    monkeypatch.setattr(os, "environ", {})
    return folder


def configure(**variables):
    os.environ.update(variables)
    environment.configure(Config(cache={"dir": "/shared"}))
    return {name: Path(os.environ[name]) for name in environment.COMPILE_CACHES}


def test_compiled_code_is_private_and_found_by_the_next_job(tmp):
    first = configure(CUDA_CACHE_PATH="/mine")
    assert first.pop("CUDA_CACHE_PATH") == Path("/mine")
    assert all(path.is_relative_to(tmp / NAME) for path in first.values())
    assert stat.S_IMODE((tmp / NAME).stat().st_mode) == 0o700
    os.environ.clear()
    assert configure().items() > first.items()


@pytest.mark.parametrize("kind", ["link", "open", "file", "foreign"])
def test_a_name_that_is_taken_is_left_alone(tmp, tmp_path, monkeypatch, kind):
    taken = tmp / NAME
    if kind == "link":
        (tmp_path / "target").mkdir(mode=0o700)
        taken.symlink_to(tmp_path / "target")
    elif kind == "file":
        taken.touch(0o600)
    else:
        taken.mkdir()
        taken.chmod(0o777 if kind == "open" else 0o700)
    if kind == "foreign":
        lstat, theirs = Path.lstat, SimpleNamespace(st_mode=taken.stat().st_mode, st_uid=os.getuid() + 1)
        monkeypatch.setattr(Path, "lstat", lambda path: theirs if path == taken else lstat(path))
    chosen = node_cache.node_cache()
    assert chosen.parent == tmp and chosen != taken and stat.S_IMODE(chosen.stat().st_mode) == 0o700
    assert node_cache.node_cache() == chosen


def test_tmpdir_is_used_unless_it_is_shared_missing_or_the_jobs_own(tmp, tmp_path, monkeypatch):
    scratch = tmp_path / "job_918273"
    scratch.mkdir(mode=0o700)
    os.environ["TMPDIR"] = str(scratch / "absent")
    assert node_cache.node_cache() == tmp / NAME
    os.environ["TMPDIR"] = str(scratch)
    assert node_cache.node_cache() == scratch / NAME
    os.environ["SLURM_JOB_ID"] = "918273"
    assert node_cache.node_cache() == tmp / NAME
    del os.environ["SLURM_JOB_ID"]
    mounts = [SimpleNamespace(mountpoint=str(scratch), fstype="lustre"), SimpleNamespace(mountpoint="/", fstype="xfs")]
    monkeypatch.setattr(node_cache.psutil, "disk_partitions", lambda all: mounts)
    assert node_cache.node_cache() == tmp / NAME


def test_with_no_safe_folder_the_shared_cache_is_used_and_that_is_said(tmp, monkeypatch):
    warnings = []
    monkeypatch.setattr(environment.log, "warning", lambda text, *values: warnings.append(text % values))
    tmp.chmod(0o777)  # with no sticky bit, anyone can rename what is in it
    assert configure() == configure()
    assert os.environ["TRITON_HOME"] == "/shared/triton" and not list(tmp.iterdir())
    assert len(warnings) == 1 and "Set TMPDIR" in warnings[0]


def test_a_job_does_not_trust_the_folder_of_the_node_that_submitted_it(tmp):
    configure(TRITON_HOME="/mine")
    shutil.rmtree(tmp / NAME)
    (tmp / NAME).symlink_to(tmp)
    again = configure()
    assert again.pop("TRITON_HOME") == Path("/mine")
    assert not any(path.is_relative_to(tmp / NAME) for path in again.values())


def test_inductors_own_default_is_not_taken_for_the_users(tmp):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    paths = configure(TORCHINDUCTOR_CACHE_DIR=default_cache_dir())
    assert paths["TORCHINDUCTOR_CACHE_DIR"] == tmp / NAME / "inductor"
