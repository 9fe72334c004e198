import json
import subprocess
import sys

import pytest

from tests.launching import environment
from tests.planner.ranks import ENGINES


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "results.json"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run(
        [sys.executable, *torchrun, "-m", "tests.planner.ranks", path], env=environment(), check=True, timeout=600
    )
    return json.loads(path.read_text())


@pytest.mark.parametrize("case", ENGINES)
def test_sharded_engines_are_planned(results, case):
    assert results[case] == pytest.approx(1, abs=0.1)


def test_all_ranks_back_off_together(results):
    first, second = results["back_off"]
    assert first == second
    assert first["recompute"] > 0


def test_no_rank_holds_the_model_while_loading():
    command = [sys.executable, "-m", "bench.load", "--layers=4"]
    result = json.loads(subprocess.run(command, env=environment(), capture_output=True, check=True, timeout=600).stdout)
    assert result["model_gb"] > 1
    assert len(result["growth"]) == 4
    assert all(0.25 <= share < 0.4 for share in result["growth"])
