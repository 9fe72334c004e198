import functools
import os

import pytest

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo", DO_NOT_TRACK="1"
)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(name) is the folder of that tiny model from tests/tiny.py."""
    from tests import tiny

    return functools.cache(lambda name: tiny.save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=[True, False], ids=["bf16 products", "widened"])
def either_cpu(request, monkeypatch):
    """The kernels take the path of each kind of processor, whichever this one is."""
    monkeypatch.setattr("trainer.kernels.widening.has_bf16_products", lambda: request.param)
