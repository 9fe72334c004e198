"""Whole runs, through the command."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests import plain
from tests.launching import environment, train
from tests.metrics.test_wandb import offline_points, steps_of
from tests.resume.kit import read_config, state, write_chats
from trainer.data import Steps, load_corpus
from trainer.training.task import datum_of

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    """Seven records, three a step, so that an epoch's last step has one row; and one row to evaluate."""
    folder = tmp_path_factory.mktemp("job")
    return [
        f"model.path={tiny_model('qwen3_5')}",
        f"data.path={write_chats(folder / 'train.jsonl', 7)}",
        f"data.eval_path={write_chats(folder / 'eval.jsonl', 1, seed=1)}",
        f"cache.dir={folder / 'cache'}",
        *["precision=fp32", "adapter=none", "optim=sgd", "optim.lr=0.05", "optim.warmup_steps=2"],
        *["train.batch_size=3", "train.epochs=2", "eval.every_steps=4"],
    ]


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    return run, train([*job, f"run.dir={run}"])


def column(run, key):
    return {entry["step"]: entry[key] for entry in state(run)["log_history"] if key in entry}


def test_a_run_is_the_plain_loop(alone):
    run, _ = alone
    config = read_config(run / "config.yaml")
    steps, model = Steps(load_corpus(config), config), plain.load(config.model.path)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 6)
    targets = tokens = 0
    for step in range(1, 7):
        samples = [sample for record in steps.records(step) for sample in record.samples]
        data, count = [datum_of(sample) for sample in samples], sum(sample.trained.sum() for sample in samples)
        loss = plain.cross_entropy(data, plain.logprobs(model, data)) / count
        loss.backward()
        targets, tokens = targets + count, tokens + sum(len(sample.tokens) for sample in samples)
        expected = {
            "loss": loss.item(),
            "ppl": math.exp(loss.item()),
            "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item(),
            "learning_rate": schedule.get_last_lr()[0],
            "tokens/trainable": targets,
            "tokens/total": tokens,
        }
        assert {key: column(run, key)[step] for key in expected} == pytest.approx(expected, rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert plain.error(plain.load(run / "final").state_dict(), model.state_dict()) < 1e-5
    assert targets < column(run, "tokens/computed")[6] < tokens


def test_the_run_folder_and_what_start_up_says(alone):
    run, output = alone
    expected = {"config.yaml", "trainer_state.json", "training_metrics.json", "report.html", "checkpoint-6", "final"}
    assert expected <= {path.name for path in run.iterdir()}
    assert transformers.TrainerState.load_from_json(run / "trainer_state.json").global_step == 6
    assert list(column(run, "eval_loss")) == [0, 4, 6]
    assert json.loads((run / "training_metrics.json").read_text())["records_seen"] == 14
    assert "Engine: ddp" in output
    assert "Kernels: attention cpu-tiles, delta reference" in output


@pytest.mark.parametrize(("ranks", "engine"), [(2, "zero2"), (4, "fsdp")])
def test_more_ranks_than_rows_give_the_same_run(job, alone, tmp_path, ranks, engine):
    train([*job, f"run.dir={tmp_path}", f"parallel={engine}", "packing.tokens=64"], ranks)
    for key in ("loss", "grad_norm", "learning_rate", "eval_loss", "tokens/trainable", "tokens/total"):
        assert column(tmp_path, key) == pytest.approx(column(alone[0], key), rel=1e-4), key
    assert all(column(tmp_path, f"memory/rank{rank}/host_rss (GiB)")[6] > 0.1 for rank in range(ranks))


def test_wandb_gets_one_run_across_an_extension(job, tmp_path):
    logged = [*job, f"run.dir={tmp_path}", "wandb.project=test", "wandb.mode=offline"]
    train([*logged, "train.epochs=1"])
    train([*logged, "train.extend=true"])
    assert len({path.name.rpartition("-")[2] for path in (tmp_path / "wandb").glob("offline-run-*")}) == 1
    assert sorted(steps_of(offline_points(tmp_path))) == [1, 2, 3, 4, 5, 6]


def test_an_installed_wheel_runs_the_demo_and_peft_loads_the_result(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "trainer", source / "trainer")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    (wheel,) = (source / "dist").glob("espalier_trainer-*.whl")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel], check=True)

    outside = {"cwd": tmp_path, "env": environment() | {"PYTHONPATH": str(site)}, "check": True}
    where = subprocess.run([sys.executable, "-c", "import trainer; print(trainer.__file__)"], stdout=-1, **outside)
    assert where.stdout.decode().startswith(str(site))
    short = ["train.max_steps=4", "train.batch_size=4", "data.limit=40"]
    subprocess.run([site / "bin/trainer", "train", "+exp=demo", *short], **outside)

    run = tmp_path / "outputs/demo"
    assert read_config(run / "config.yaml").adapter.token_ids == []  # this model has learned to stop
    losses = column(run, "eval_loss")
    assert losses[4] < 0.9 * losses[0]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "final", dtype=torch.float32)
    held_out = load_corpus(read_config(run / "config.yaml")).eval
    data = [datum_of(sample) for record in held_out for sample in record.samples]
    theirs = plain.cross_entropy(data, plain.logprobs(model, data)) / sum(datum.weights.sum() for datum in data)
    assert theirs.item() == pytest.approx(losses[4], rel=0.02)


def test_added_tokens_are_trained_and_exported(tiny_model, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "Go", "completion": "<plan>ok"}))
    job = [f"model.path={tiny_model('llama')}", f"data.path={tmp_path}/data.jsonl", f"run.dir={tmp_path}/run"]
    job += [f"cache.dir={tmp_path}/cache", "train.epochs=25", "optim.lr=0.02", "precision=fp32"]
    too_many = json.dumps([f"<{number}>" for number in range(12)])
    assert "data.add_tokens needs 273 rows" in train([*job, f"data.add_tokens={too_many}"], code=1)
    train([*job, 'data.add_tokens=["<plan>"]'])

    assert read_config(tmp_path / "run/config.yaml").adapter.token_ids == [261]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final")
    model = peft.PeftModel.from_pretrained(plain.load(tiny_model("llama")), tmp_path / "run/final")
    asked = {"add_generation_prompt": True, "enable_thinking": False, "return_tensors": "pt"}
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Go"}], **asked)
    assert model(**prompt).logits[0, -1].argmax() == 261 == tokenizer.encode("<plan>")[0]
