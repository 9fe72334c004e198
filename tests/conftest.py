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


@pytest.fixture(scope="session")
def nullgpu():
    """Sets the stand-in GPU up. Every test or fixture that starts a process on it asks for this."""
    from tests.nullgpu.install import Unavailable, install

    try:
        install()
    except Unavailable as reason:
        pytest.skip(str(reason))


def _forbid_skip(report, allowed=False):
    """CI has all that the tests need but a GPU, so any other skip there is a test that has silently stopped running."""
    if os.environ.get("ESPALIER_NO_SKIPS") and report.skipped and not allowed and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), allowed=item.get_closest_marker("gpu") is not None)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))
