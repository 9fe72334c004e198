import functools

import pytest

from tests.launching import train
from tests.resume.kit import SETTINGS, write_chats


@pytest.fixture(scope="session")
def common(tiny_model, tmp_path_factory):
    """The small run's overrides, all but its folder. Its evaluation has two chunks."""
    folder = tmp_path_factory.mktemp("resume")
    return [
        *SETTINGS,
        f"model.path={tiny_model('llama')}",
        f"data.path={write_chats(folder / 'train.jsonl', 22)}",
        f"data.eval_path={write_chats(folder / 'eval.jsonl', 21, seed=1)}",
        f"cache.dir={folder / 'cache'}",
    ]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def job(common, run):
    """The small run's overrides, with `run` as its folder."""
    return [*common, f"run.dir={run}"]


@pytest.fixture(scope="session")
def unbroken(common, tmp_path_factory):
    """unbroken(*overrides, ranks=1) is the folder of that run, done in one go. Copy it to change it."""

    @functools.cache
    def unbroken(*overrides, ranks=1):
        folder = tmp_path_factory.mktemp("unbroken")
        train([*common, *overrides, f"run.dir={folder}"], ranks)
        return folder

    return unbroken
