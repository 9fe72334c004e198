import subprocess
import sys
from pathlib import Path

import pytest

from tests.resume.kit import read_config
from trainer.config import dump_config, load_config
from trainer.config.compose import CONF
from trainer.errors import UserError

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optim.lrr=1"], ["'optim.lrr'", "'optim.lr'"]),
        (["+train.batchsize=1"], ["'train.batchsize'", "'train.batch_size'"]),
        (["+adaptr.rank=1"], ["'adaptr.rank'", "'adapter.rank'"]),
        (["parallel=zero4"], ["parallel=zero4", "zero3"]),
        (["+exp=dmeo"], ["exp=dmeo", "'demo'"]),
        (["exp=demo"], ["+exp"]),
        (["train.batch_size=0"], ["train.batch_size=0", "greater than 0"]),
        (["train.batch_size=true"], ["train.batch_size", "a number"]),
        (["optim.lr=nan"], ["optim.lr=nan"]),
        (["optim.betas=[0.9,2]"], ["optim.betas.1=2"]),
        (["precision=fp16"], ["precision='fp16'", "'bf16'"]),
        (["packing.tokens=many"], ["packing.tokens='many'", "'auto'"]),
        (["data.path=a(1).json"], ["quote"]),
        (["run.name=1.10"], ["run.name", "quotes"]),
        (["data.add_tokens=[a,1.10]"], ["data.add_tokens", "quotes"]),
        (["data.path=a.jsonl", "eval.patience=2"], ["eval.patience", "data.eval_path"]),
        (["data.path=a.jsonl", "data.eval_fraction=0.1", "eval.patience=2"], ["eval.every_steps"]),
        (["+exp=qwen9b_cot", "data.limit=64"], ["limit=64", "data.path"]),
        (["adapter=qlora", "parallel=zero3"], ["parallel=fsdp"]),
        (["parallel=zero2", "parallel.offload=all"], ["parallel=zero3"]),
        (["optim=adamw8bit", "parallel.offload=optimizer"], ["optim=adamw"]),
    ],
)
def test_a_mistake_is_named_in_one_line(overrides, words):
    with pytest.raises(UserError) as caught:
        load_config(overrides)
    assert "\n" not in str(caught.value)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ("adapter=qlora", 2e-4),
        ("adapter=none", 1e-5),
        ("adapter.name=none", 1e-5),
        ("objective.name=dpo", 5e-6),
        ("objective=dpo adapter=none", 5e-6),
        ("adapter=none optim.lr=2e-4", 2e-4),
        ("+exp=demo objective=dpo optim.lr=null", 5e-6),
    ],
)
def test_the_default_rate_follows_the_job_however_that_is_spelled(overrides, rate):
    assert load_config(overrides.split()).optim.lr == rate


def own_experiment(folder, text):
    (folder / "exp").mkdir()
    (folder / "exp" / "mine.yaml").write_bytes(text.encode())
    return load_config(["+exp=mine"], str(folder))


def test_a_mistyped_key_in_yaml(tmp_path):
    with pytest.raises(UserError, match=r"'optim.warmup_step'. Did you mean 'optim.warmup_steps'"):
        own_experiment(tmp_path, "# @package _global_\noptim:\n  warmup_step: 3\n")


@pytest.mark.parametrize("header", ["# @package _global_\n", "\ufeff# @package _global_\r\n", ""])
def test_an_experiment_of_ones_own_as_people_save_it(tmp_path, header):
    text = "defaults:\n  - override /adapter: none\ndata:\n  thinking: off\n  date: 2026-03-01\noptim:\n  lr: 3e-5\n"
    config = own_experiment(tmp_path, header + text)
    assert (config.run_name, config.adapter.name, config.optim.lr) == ("mine", "none", 3e-5)
    assert (config.data.thinking, config.data.date) == ("off", "2026-03-01")


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONF / "exp").glob("*.yaml")))
def test_every_experiment_composes_and_reads_back(name, tmp_path):
    config = load_config([f"+exp={name}"])
    assert config.run_dir == Path("outputs") / name
    assert config.model.path and config.data.path
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert read_config(tmp_path / "config.yaml") == config


def test_a_mistyped_key_fails_before_torch_is_imported():
    command = [sys.executable, "-X", "importtime", ROOT / "launch/train.py", "--local_rank=0", "optim.lrr=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == "error: Unknown key 'optim.lrr'. Did you mean 'optim.lr'?"
    assert " torch\n" not in result.stderr
