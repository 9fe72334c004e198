import pytest

from tests import tiny
from tests.data.helpers import jsonl
from trainer.config import Config
from trainer.data import load_corpus


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model("qwen3_5")


@pytest.fixture(scope="session")
def decode():
    return tiny.tokenizer().decode


@pytest.fixture
def write(tmp_path):
    """write(rows, text or bytes, name) is the path of that file."""

    def write(content, name="data.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = jsonl(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def settings(model, tmp_path):
    """settings(path, **data keys) is a config for the tiny model, with a cache of its own."""

    def settings(path, objective="sft", train=None, model=model, **data):
        return Config(
            model={"path": str(model)},
            cache={"dir": str(tmp_path / "cache")},
            objective={"name": objective},
            train=train or {},
            data={"path": path, **data},
        )

    return settings


@pytest.fixture
def load(settings, write):
    """load(rows or a path, **data keys) is the corpus."""

    def load(rows, **data):
        return load_corpus(settings(write(rows) if isinstance(rows, list) else str(rows), **data))

    return load
