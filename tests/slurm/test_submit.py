"""What `trainer submit` settles before it asks SLURM for anything."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from bench.shapes import save_shape
from trainer.cli import main
from trainer.config import load_config
from trainer.config.sweep import expand_sweep, quoted
from trainer.errors import UserError


@pytest.fixture(autouse=True)
def sbatch(tmp_path, monkeypatch):
    """The only sbatch in reach notes each script and its environment, so that nothing here can reach a cluster."""
    monkeypatch.chdir(tmp_path)
    Path("sbatch").write_text("#!/bin/sh\n/bin/cat >> scripts; export -p >> exported; echo '7;cluster'\n")
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def folders(*overrides):
    return [str(load_config(run).run_dir) for run in expand_sweep(overrides)]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.acount=lab", "Did you mean 'slurm.account'"),
        ("slurm.time=8h", "slurm.time: it was read as '8h'"),
        ("slurm.options=['--constraint h100']", "is not one long option"),
        ("data.path=./absent.jsonl", "absent.jsonl"),
        ("data.path=null", "data.path is not set"),
        ("data.chat_template=absent.jinja", "absent.jinja"),
        ("model.path=someone/not-downloaded", "trainer prepare"),
        ("optim.lr=1e-4,2e-4", "--multirun"),
    ],
)
def test_a_mistake_is_found_before_the_queue(local, override, message):
    with pytest.raises(SystemExit, match=message):
        main(["submit", *local, override])
    assert not Path("scripts").exists()


def test_a_time_that_yaml_reads_as_a_number_is_refused(tmp_path):
    Path("site").mkdir()
    Path("site/here.yaml").write_text("# @package _global_\nslurm:\n  time: 12:00:00\n")
    with pytest.raises(UserError, match=r"slurm\.time: it was read as 43200.*with the quotes"):
        load_config(["+site=here"], str(tmp_path))


def test_a_machine_without_slurm_is_named(local):
    Path("sbatch").unlink()
    with pytest.raises(SystemExit, match="There is no sbatch here"):
        main(["submit", *local])


def test_a_sweep_is_submitted_only_if_all_of_it_is_sound(local):
    with pytest.raises(SystemExit, match=r"absent\.jsonl"):
        main(["submit", "-m", *local, "data.path=builtin:arithmetic,./absent.jsonl"])
    assert not Path("scripts").exists()


def test_a_sweep_submits_one_job_for_each_run_with_the_users_environment(local, capsys, monkeypatch):
    monkeypatch.delenv("TRITON_HOME", raising=False)
    main(["submit", *local, "-m", "optim.lr=1e-4,2e-4", "train.seed=range(2)"])
    names = [f"outputs/run-optim.lr_{lr}-train.seed_{seed}" for lr in ("0.0001", "0.0002") for seed in (0, 1)]
    assert capsys.readouterr().out.splitlines() == [f"Submitted job 7: {name}" for name in names]
    commands = [shlex.split(line) for line in Path("scripts").read_text().splitlines() if line.startswith("exec")]
    configs = [load_config(command[5:]) for command in commands]
    assert [str(config.run_dir) for config in configs] == names
    assert [(config.optim.lr, config.train.seed) for config in configs] == [(1e-4, 0), (1e-4, 1), (2e-4, 0), (2e-4, 1)]
    assert "TRITON_HOME" not in Path("exported").read_text() and "TRITON_HOME" not in os.environ
    assert Path("scripts").read_text().count("#SBATCH --mem=") == 4


@pytest.fixture
def memory(tmp_path, capsys):
    """The GiB that the printed script asks for, for a full fine-tune of a model with 1.05 billion weights."""
    folder = save_shape("llama-3-8b", tmp_path / "model", num_hidden_layers=1, intermediate_size=128)

    def ask(*overrides):
        main(["submit", "--print", f"model.path={folder}", "adapter=none", "data.max_length=512", *overrides])
        return [int(size) for size in re.findall(r"#SBATCH --mem=(\d+)G?\n", capsys.readouterr().out)]

    return ask


def nodes_have(*mib):
    Path("sinfo").write_text("#!/bin/sh\n" + "".join(f"echo {each}\n" for each in mib))
    Path("sinfo").chmod(0o755)


def test_the_memory_request_follows_the_plan(memory):
    plain, offloaded = memory("-m", "parallel.offload=none,optimizer")
    assert 20 < plain < 28  # a process, and 12 bytes a weight for a checkpoint
    assert 8 <= offloaded - plain <= 10  # 8 bytes a weight, and the margin
    assert memory("slurm.nodes=4") == memory("slurm.options=['--nodes=4']") < [plain - 8]
    four = memory("slurm.gpus_per_node=4")
    assert memory("slurm.gpus_per_node=0", "slurm.options=['--gres=gpu:h100:4']") == four > [plain + 12]
    assert memory("slurm.gpus_per_node=0") > [plain + 12]  # a CPU job holds its training state there too


def test_a_small_card_needs_host_memory_for_activations(local, tmp_path, capsys):
    model = f"model.path={save_shape('llama-3-8b', tmp_path / 'model')}"
    main(["submit", "--print", "-m", model, "data.max_length=16384", "slurm.gpu_type=h100,nvidia_l4,unheard_of"])
    roomy, small, unknown = map(int, re.findall(r"--mem=(\d+)G", capsys.readouterr().out))
    assert small - roomy >= 8 and unknown == roomy


def test_the_users_own_memory_request_stands(memory, monkeypatch):
    assert memory("slurm.memory=3G") == memory("slurm.options=['--mem=3G']") == [3]
    assert memory("slurm.options=['--mem-per-gpu=3G']") == memory("slurm.memory=default") == []
    assert memory("slurm.options=['--mem-bind=local']") == memory() != []
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "1G")
    assert memory() == []


def test_the_memory_request_is_weighed_against_the_nodes(memory):
    wanted = memory()
    nodes_have(4000, 64_000)
    assert memory() == wanted
    nodes_have(16_000)  # short only of the allowances
    assert memory() == [0]
    nodes_have(1)  # memory is not counted
    assert memory() == []
    nodes_have(8192)
    with pytest.raises(SystemExit, match=r"the largest node has 8 GiB.*plan\.host_memory=8GB"):
        memory()


def test_a_script_is_printed_without_the_model(capsys):
    main(["submit", "--print", "model.path=someone/not-downloaded"])
    printed = capsys.readouterr()
    assert "#SBATCH" in printed.out and "--mem" not in printed.out
    assert "asks for no memory" in printed.err and "trainer prepare" in printed.err


def test_each_run_of_a_sweep_has_its_own_folder():
    assert folders("+exp=demo,qwen3b_lora") == ["outputs/demo", "outputs/qwen3b_lora"]
    assert folders("+exp=demo", "train.seed=1,2", "run.name=s${train.seed}") == ["outputs/s1", "outputs/s2"]
    assert folders("+exp=demo", "run.dir=/r", "parallel=ddp,fsdp") == ["/r/parallel_ddp", "/r/parallel_fsdp"]
    alike = folders("+exp=demo", f"data.path='../a/b','../a b','{'x' * 300}1','{'x' * 300}2'")
    assert len(set(alike)) == 4
    assert all(Path(name).parent == Path("outputs") and len(name) < 255 for name in alike)


@pytest.mark.parametrize("sweep", ["optim.lr=1e-4,0.0001", "optim.lr=interval(0,1)", "optim=glob(*)", "optim.lr=1,,"])
def test_a_sweep_without_distinct_values_is_refused(sweep):
    with pytest.raises(UserError, match=r"twice|Cannot sweep|Cannot read"):
        expand_sweep(["+exp=demo", sweep])


@pytest.mark.parametrize("text", ["it's", 'a "b", c', "back\\", "${HOME}", "a\\${b}", "1e3", "null"])
def test_quoted_text_is_read_back(text):
    assert load_config([f"run.name={quoted(text)}"]).run.name == text


def _arguments_of(script, **variables):
    """What bash makes of the script's last line."""
    line = script.splitlines()[-1].replace("exec", r"printf '%s\0'", 1)
    return (
        subprocess.run(["/bin/bash", "-c", line], env=variables, capture_output=True).stdout.decode().split("\0")[:-1]
    )


def test_escapes_reach_neither_the_job_name_nor_the_terminal(local, capsys):
    name = "run.name='a\x1b[2J\x9b b'"
    main(["submit", "--print", *local, "slurm.memory=1G", "slurm.options=['--comment=\x1b']", name])
    script = capsys.readouterr().out
    assert "#SBATCH --job-name=a_[2J__b\n" in script and script.replace("\n", "").isprintable()
    assert _arguments_of(script)[-1] == name


def test_credentials_reach_the_job_and_not_its_script(local, capsys):
    secrets = ["+data.template_args.api_key=hunter2", "slurm.options=['--export=ALL,HF_TOKEN=hunter2']"]
    main(["submit", *local, "slurm.memory=1G", *secrets])
    script = Path("scripts").read_text()
    exported = [shlex.split(line)[1] for line in Path("exported").read_text().splitlines() if "ESPALIER_OVER" in line]
    assert _arguments_of(script, **dict(each.split("=", 1) for each in exported))[-2:] == secrets
    assert _arguments_of(script) == []
    main(["submit", "--print", *local, "slurm.memory=1G", *secrets])
    out, err = capsys.readouterr()
    assert "hunter2" not in script + out + err
    assert "Export ESPALIER_OVERRIDE_1='+data.template_args.api_key=...'" in err and "sbatch --export=..." in err
