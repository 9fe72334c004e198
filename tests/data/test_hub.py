"""A login node with a network, then jobs without one. Each runs in a process, as the hub's client reads
its environment once."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.helpers import chat, jsonl
from tests.data.hub_server import Hub
from trainer.api import Learner
from trainer.config import Config, load_config
from trainer.data import lookup
from trainer.errors import UserError
from trainer.resources import environment, hub

CARD = b"""---
configs:
- config_name: easy
  data_files:
  - {split: train, path: easy/train-*}
  - {split: test, path: easy/test-*}
- config_name: hard
  data_files: hard/*
---
"""
JOB = [
    "model.path=org/model",
    "data.path=org/set",
    "data.eval_path=org/set",
    "data.subset=easy",
    "data.limit=3",
]
CHECK = "from trainer import config; from trainer.resources import environment, hub; import sys; "
CHECK += "c = config.load_config(sys.argv[1:]); environment.configure(c); from trainer.data import lookup; "
CHECK += "lookup.check_local(c)"
SMALL = CHECK.replace("lookup.check_local(c)", "hub.model_folder(c, weights=False)")


def data_set(answer):
    names = ["easy/train-0", "easy/train-1", "easy/train-2", "easy/test-0", "hard/all"]
    rows = {f"{name}.jsonl": jsonl([chat(f"{name} {i}", answer) for i in range(2)]).encode() for name in names}
    return rows | {"README.md": CARD}


@pytest.fixture
def server(model):
    server = Hub()
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    server.push("org/model", files | {"pytorch_model.bin": b"old", "consolidated.safetensors": b"twice"})
    server.push("org/set", data_set("A"))
    yield server
    server.stop()


@pytest.fixture
def run(tmp_path):
    """Runs Python against a hub, with a home folder that not even root can write: it is a file."""
    (tmp_path / "home").touch()

    def run(url, *arguments):
        env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}
        env |= {"HOME": str(tmp_path / "home"), "HF_ENDPOINT": url}
        command = [sys.executable, *arguments, f"cache.dir={tmp_path / 'cache'}"]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    return run


def test_prepare_pins_and_downloads_what_a_job_with_no_network_needs(server, run, model):
    prepared = run(server.url, "-m", "trainer", "prepare", *JOB)
    assert prepared.returncode == 0, prepared.stderr
    assert server.heads["org/set"] in prepared.stdout
    assert "Training data: 3 records" in prepared.stdout
    assert "Evaluation data: 2 records" in prepared.stdout
    data = {"README.md", "easy/train-0.jsonl", "easy/train-1.jsonl", "easy/test-0.jsonl"}
    assert set(server.downloads) == {path.name for path in model.iterdir()} | data

    def inspect():
        result = run(server.url, "-m", "trainer", "inspect", "--json", "--records=0", *JOB)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["targets"]

    newer = server.push("org/set", data_set("AA"))
    assert inspect() == 3 * 2
    assert newer in run(server.url, "-m", "trainer", "prepare", "--update", *JOB).stdout
    unknown = run(server.url, "-m", "trainer", "prepare", *JOB, "data.path=org/other")
    assert "dataset 'org/other' is neither a local path nor on the hub" in unknown.stderr

    server.stop()
    assert inspect() == 3 * 3
    assert run(server.url, "-c", CHECK, *JOB).returncode == 0
    missing = run(server.url, "-m", "trainer", "inspect", *JOB, "data.split=test")
    assert missing.stderr.startswith("error: The dataset 'org/set'")
    assert "lacks its split 'test'; the hub cannot be reached" in missing.stderr


def test_a_test_file_that_the_hub_counts_as_training_data_is_refused(server, run):
    server.push("org/loose", {f"{name}.jsonl": jsonl([chat(name, "A")]).encode() for name in ("Train", "Test")})
    refused = run(server.url, "-m", "trainer", "inspect", "model.path=org/model", "data.path=org/loose")
    assert "includes Test.jsonl, which is named like held-out data" in refused.stderr


def test_prepare_fetches_the_starting_adapter_with_its_rendering(server, run, model, tmp_path):
    Learner(load_config([f"model.path={model}"])).export(adapter := tmp_path / "adapter")
    server.push("org/adapter", {path.name: path.read_bytes() for path in adapter.iterdir()})
    prepared = run(server.url, "-m", "trainer", "prepare", JOB[0], "data=demo", "train.init_from=org/adapter")
    assert prepared.returncode == 0 and server.heads["org/adapter"] in prepared.stdout, prepared.stderr
    assert "README.md" not in server.downloads
    assert {"adapter_model.safetensors", "export.json"} < set(server.downloads)
    assert server.downloads.count("chat_template.jinja") == 2


def test_weights_are_downloaded_only_when_asked_for(server, run):
    assert run(server.url, "-c", SMALL, JOB[0]).returncode == 0
    assert "tokenizer.json" in server.downloads
    assert "lacks its weights (model-00001-of-" in run(server.url, "-c", CHECK, JOB[0]).stderr
    assert not [name for name in server.downloads if name.endswith(".safetensors")]


def test_a_hub_that_never_answers_is_given_up_on(run):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = run(f"http://127.0.0.1:{silent.getsockname()[1]}", "-m", "trainer", "prepare", *JOB)
    assert result.stderr.startswith("error: The model 'org/model'")
    assert "`trainer prepare`" in result.stderr


def test_what_a_local_job_lacks_is_named(settings, write, model, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    lookup.check_local(settings(write([chat("Q", "A")]), model=own))
    with pytest.raises(UserError, match=r"Found no .* at gone\.jsonl"):
        lookup.check_local(settings("gone.jsonl", model=own))
    (shard := sorted(own.glob("*.safetensors"))[1]).unlink()
    assert hub.model_folder(settings(None, model=own), weights=False) == own
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        hub.model_folder(settings(None, model=own))
    with pytest.raises(UserError, match="is not a folder"):
        hub.model_folder(settings(None, model=tmp_path / "gone"))


@pytest.mark.parametrize("given", [{}, {"HF_HOME": "/scratch/hf"}])
def test_every_cache_is_under_cache_dir_or_hf_home_or_on_the_node(monkeypatch, given):
    monkeypatch.setattr(environment, "node_cache", lambda: Path("/node"))
    monkeypatch.setattr(os, "environ", {"HOME": "/home/me", "MPLCONFIGDIR": "/mine", **given})
    environment.configure(Config(cache={"dir": None if given else "/scratch/cache"}))
    outside = {name: value for name, value in os.environ.items() if not value.startswith(("/scratch/", "/node"))}
    capacities = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"
    for setting in (
        "PYTORCH_ALLOC_CONF",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED",
        "TRITON_DEFAULT_FP_FUSION",
        *capacities,
    ):
        del outside[setting]  # no path
    assert outside == {"HOME": "/home/me", "MPLCONFIGDIR": "/mine"} | environment.NO_TELEMETRY
    assert {"HF_HOME", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"} < set(os.environ)


def test_downloads_move_even_if_the_hubs_library_was_imported_first(server, run, tmp_path):
    (tmp_path / "home").unlink()  # the library will look for a login there
    done = run(server.url, "-c", f"import huggingface_hub.constants; {SMALL}", JOB[0])
    assert done.returncode == 0, done.stderr
    assert list((tmp_path / "cache/huggingface/hub").glob("models--org--model/snapshots/*/config.json"))


def test_a_login_is_still_found_when_downloads_move(monkeypatch, write, tmp_path):
    token = write("made up", ".cache/huggingface/token")
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    environment.configure(Config(cache={"dir": "/scratch/cache"}))
    assert os.environ["HF_TOKEN_PATH"] == token


def test_a_cache_that_another_program_partly_filled_is_used_and_completed(server, run, tmp_path):
    repo, commit = tmp_path / "cache/huggingface/hub/models--org--model", server.heads["org/model"]
    for name, data in {"refs/main": commit.encode(), f"snapshots/{commit}/config.json": b"{}"}.items():
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_bytes(data)
    assert "lacks its weights (model.safetensors)" in run(server.url, "-c", CHECK, JOB[0]).stderr
    assert run(server.url, "-c", SMALL, JOB[0]).returncode == 0
    assert "tokenizer.json" in server.downloads
