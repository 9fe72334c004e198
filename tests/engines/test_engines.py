"""Every engine against the plain model, on real ranks. The checks are in ranks.py."""

import functools
import json
import subprocess
import sys

import pytest

from tests import published, tiny
from tests.engines.ranks import CHECKS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name in ("llama", "llama_tied", "qwen3_5", "gemma3", "gpt2", "mixtral"):
        tiny.save_model(name, models / name)
    published.save_qwen3_5(models / "published")

    @functools.cache
    def launch(ranks):
        results = models / f"{ranks}.json"
        results.write_text("{}")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, f"--nproc-per-node={ranks}", "-m", "tests.engines.ranks", models, results]
        log = subprocess.run(command, capture_output=True, text=True, timeout=900).stderr
        return json.loads(results.read_text()), log

    return launch


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks in CHECKS for name in CHECKS[ranks]])
def test_on_ranks(outcomes, ranks, name):
    results, log = outcomes(ranks)
    assert name in results, f"The ranks ended before this check:\n{log[-4000:]}"
    assert not results[name], results[name]
