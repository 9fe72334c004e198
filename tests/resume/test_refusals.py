"""A folder is continued only by the run that it holds."""

import shutil
import subprocess
import sys

import pytest

from tests import launching, tiny
from tests.data.hub_server import Hub
from tests.launching import train
from tests.resume import faults, kit
from trainer.checkpoint.changes import Changes
from trainer.checkpoint.store import find_checkpoint
from trainer.config import load_config
from trainer.distributed.stopping import STOPPED_EXIT_CODE as STOPPED
from trainer.errors import UserError


def refusal(overrides, ranks=1):
    output = train(overrides, ranks, faults.no_weights, code=1)
    assert output.count("error") == 1
    assert "run.name" in output
    return output


@pytest.mark.parametrize(
    "change",
    [
        "optim.lr=0.1",
        "optim=sgd",
        "optim.betas=[0.8,0.9]",
        "train.seed=1",
        "train.batch_size=4",
        "precision=fp32",
        "adapter=qlora",
        "adapter.targets=[q_proj]",
        "adapter.dropout=0.1",
        "objective.beta=0.5",
        "train.init_from=elsewhere",
    ],
)
def test_settings_that_change_the_result(change):
    (named,) = Changes(load_config(), load_config([change])).forbidden()
    assert named.startswith(change.partition("=")[0])


def test_settings_that_do_not():
    free = "parallel=zero3 parallel.offload=all packing=flat packing.tokens=99 compile=on checkpoint.keep=9 "
    free += "eval.every_steps=3 wandb.project=x cache.dir=x run.name=x slurm.account=x profile.steps=[1]"
    changes = Changes(load_config(), load_config(free.split()))
    assert changes.forbidden() == changes.of_early_stopping() == []
    assert Changes(
        *(load_config(["eval.patience=2", f"eval.every_steps={steps}"]) for steps in (2, 3))
    ).of_early_stopping()


def test_differences_are_named_before_weights_load_and_moves_are_none(job, run, tmp_path, tiny_model, unbroken):
    data, model = kit.write_chats(tmp_path / "data.jsonl", 22), shutil.copytree(tiny_model("llama"), tmp_path / "model")
    here = [*job, f"data.path={data}", f"model.path={model}"]
    train(here, before=faults.stop_after(3), code=STOPPED)
    config = (run / "config.yaml").read_text()

    assert "optim.lr was 0.003 and is now 0.5" in refusal([*here, "optim.lr=0.5"], ranks=2)
    assert "other data: data.shuffle was true and is now false" in refusal([*here, "data.shuffle=false"])
    assert "eval.patience was null and is now 2" in refusal([*here, "eval.patience=2", "eval.every_steps=5"])
    kit.write_chats(data, 22, seed=5)
    assert "other data: its rows" in refusal(here)
    kit.write_chats(data, 22)
    tiny.save(tiny.transformers.AutoModelForCausalLM.from_pretrained(model), model)
    assert f"another base model: in {model}, model.layers.0 changed" in refusal(here)
    with pytest.raises(UserError, match="not the one that was trained on"):
        find_checkpoint(run).base_folder()
    assert (run / "config.yaml").read_text() == config

    train(job)  # the same rows and model, at other paths
    kit.assert_identical(run, unbroken())


def test_a_data_error_comes_before_the_weights_are_looked_for(job, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "bad.jsonl").write_text('{"messages": []}\n')
    assert "bad.jsonl:1" in train([*job, f"model.path={model}", f"data.path={tmp_path / 'bad.jsonl'}"], code=1)


def test_a_hub_model_stays_at_the_trained_revision(job, run, tmp_path, tiny_model):
    def command(home, *arguments):
        env = launching.environment() | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / home), "HF_HUB_OFFLINE": "0"}
        arguments = [*job, "model.path=org/model", f"cache.dir={tmp_path / home}", *arguments]
        done = subprocess.run([sys.executable, "-m", "trainer", "train", *arguments], env=env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    def push(name):
        return hub.push("org/model", {path.name: path.read_bytes() for path in tiny_model(name).iterdir()})

    hub = Hub()
    try:
        trained = push("llama")
        command("one_cluster", "train.epochs=1")
        push("llama_tied")
        shutil.rmtree(tmp_path / "one_cluster")
        command("another", "train.extend=true")
    finally:
        hub.stop()
    checkpoint = find_checkpoint(run)
    assert (checkpoint.step, checkpoint.base.commit, checkpoint.base_folder().name) == (10, trained, trained)
