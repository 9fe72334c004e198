import os

import pytest

from tests.slurm.cluster import MISSING, running_cluster


@pytest.fixture(scope="package")
def _cluster():
    if MISSING:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"SLURM is not installed: no {', '.join(MISSING)}")
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster, tmp_path, monkeypatch):
    """An idle cluster, which this process and its children talk to, with tmp_path as the working folder."""
    monkeypatch.chdir(tmp_path)
    for name in os.environ.keys() - _cluster.env.keys():
        monkeypatch.delenv(name)
    for name, value in _cluster.env.items():
        monkeypatch.setenv(name, value)
    yield _cluster
    _cluster.clear()


@pytest.fixture
def local(tiny_model, tmp_path):
    """Overrides for a run whose model and data are on this disk."""
    return [
        f"model.path={tiny_model('llama')}",
        "data.path=builtin:arithmetic",
        f"cache.dir={tmp_path / 'cache'}",
        "run.name=run",
    ]
