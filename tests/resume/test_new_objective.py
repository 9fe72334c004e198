"""An objective is one new file."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import trainer
from tests.launching import Launcher, environment
from tests.resume import kit
from trainer.distributed.stopping import STOPPED_EXIT_CODE

TOY = '''
import os
import signal

from trainer.objectives import Objective


class Toy(Objective):
    """The mean over records of the squared summed log-probability."""

    def count(self, record):
        return 1

    def loss(self, logprobs, targets):
        return targets.sums(logprobs).square() / 1000

    def metrics(self, output):
        self.calls = getattr(self, "calls", 0) + 1
        if str(self.calls) == os.environ.get("STOP_AT_CALL"):
            os.kill(os.getpid(), signal.SIGTERM)
        return {"squares": sum(float(x.sum()) ** 2 for x in output.logprobs) / 1000}
'''


def test_it_trains_evaluates_and_resumes_with_no_other_edit(common, tmp_path, monkeypatch):
    package = shutil.copytree(Path(trainer.__file__).parent, tmp_path / "source/trainer")
    (package / "objectives/toy.py").write_text(TOY)
    monkeypatch.chdir(package.parent)

    def command(*words, code=0, **variables):
        with Launcher(sys.executable, "-m", "trainer", *words, env=environment() | variables) as job:
            assert job.wait() == code, job.output
            return job.output

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command("train", *common, "objective=toy", f"run.dir={whole}")
    command("train", *common, "objective=toy", f"run.dir={broken}", code=STOPPED_EXIT_CODE, STOP_AT_CALL="5")
    assert 0 < kit.steps_saved(broken)[-1] < 10
    command("train", *common, "objective=toy", f"run.dir={broken}")
    assert kit.history(broken) == kit.history(whole)
    assert len({(run / "final/adapter_model.safetensors").read_bytes() for run in (broken, whole)}) == 1

    entries = kit.state(whole)["log_history"]
    steps, evaluations = ([entry for entry in entries if key in entry] for key in ("loss", "eval_loss"))
    assert [step["loss"] for step in steps] == pytest.approx([step["squares"] for step in steps], rel=1e-5)
    assert evaluations[-1]["eval_loss"] < evaluations[0]["eval_loss"]
    scored = command("eval", whole, "precision=fp32")
    assert json.loads(scored[scored.index("{") :])["eval_loss"] == pytest.approx(evaluations[-1]["eval_loss"], rel=1e-5)
