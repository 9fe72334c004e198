"""What a job does when it stops, on a real cluster. The ranks are stand-ins; test_training.py has real ones."""

import json
import sys
import time
from pathlib import Path

import pytest

from tests.slurm.cluster import wait_for
from trainer.cli import main

STAND_IN = f"slurm.python=['{sys.executable}','{Path(__file__).with_name('stand_in.py')}']"
SBATCH = Path(__file__).parents[2] / "launch" / "train.sbatch"
AWKWARD = [
    """wandb.entity='it\\'s "$HOME" `touch injected` $(touch injected); # a\\b\n#SBATCH --nodes=9 é'""",
    "+data.template_args.x=${optim.lr}",
]


def logs():
    return "".join(path.read_text() for path in sorted(Path().glob("slurm-*.out")))


def records(start=None):
    """Every rank's record of one start, or rank 0's of each."""
    pattern = "*-0.json" if start is None else f"{start}-*.json"
    return [json.loads(path.read_text()) for path in sorted(Path("records").glob(pattern))]


def job_ids():
    return [record["env"]["SLURM_JOB_ID"] for record in records()]


def first_job():
    wait_for(lambda: len(records(0)) == 2, logs)
    return job_ids()[0]


def saved(step):
    return len(list(Path(f"outputs/run/checkpoint-{step}").glob("rank*"))) == 2


@pytest.fixture
def submit(cluster, local, monkeypatch):
    def submit(plan, *overrides):
        monkeypatch.setenv("PLAN", plan)
        main(["submit", *local, STAND_IN, "slurm.nodes=2", *overrides])

    return submit


def test_the_site_file_and_overrides_reach_every_rank_unchanged(cluster, submit, local, monkeypatch):
    Path("my conf/site").mkdir(parents=True)
    Path("my conf/site/here.yaml").write_text(
        "# @package _global_\n"
        "slurm:\n  account: lab\n  partition: cancel\n  time: '0:07:00'\n  gpus_per_node: 2\n  gpu_type: fake\n"
        '  setup:\n    - export GREETING="hello $SLURM_JOB_ACCOUNT"\n    - source ./activate\n'
    )
    Path("activate").write_text("export SEEN=$#")
    Path("trainer.py").write_text("raise SystemExit('the wrong trainer')")
    monkeypatch.setenv("SBATCH_ACCOUNT", "another")
    submit("finish", "+site=here", *AWKWARD, "--config-dir=my conf")
    cluster.drain(logs)

    ranks, [job] = records(0), job_ids()
    given = [f"--config-dir={Path('my conf').absolute()}", *local, STAND_IN, "slurm.nodes=2", "+site=here", *AWKWARD]
    assert [rank["arguments"] for rank in ranks] == [given] * 4
    assert not Path("injected").exists()
    names = ("SLURMD_NODENAME", "RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "GREETING", "SEEN")
    assert [tuple(rank["env"][name] for name in names) for rank in ranks] == [
        (f"n{1 + rank // 2}", str(rank), str(rank % 2), "4", "0,1", "hello lab", "0") for rank in range(4)
    ]
    assert [cluster.field(job, name) for name in ("State", "Partition", "TimeLimit")] == ["COMPLETED", "cancel", "7:00"]


def test_the_printed_script_can_be_submitted(cluster, submit, capsys):
    comment = """a "b" 'c' #d \\e $f"""
    submit("finish", "--print", "slurm.options=['--comment=" + comment.replace("'", "\\'") + "','--hold']")
    assert not cluster.queue()
    job = cluster.call("sbatch", "--parsable", input=capsys.readouterr().out)
    assert [cluster.field(job, name) for name in ("Comment", "NumNodes", "Name")] == [comment, "2", "run"]


def test_slurms_refusal_is_the_error(submit):
    with pytest.raises(SystemExit, match=r"error: sbatch failed: .*invalid partition specified: nowhere"):
        submit("finish", "slurm.partition=nowhere")


def test_a_run_is_requeued_before_its_time_limit(cluster, submit):
    submit("deadline deadline finish", "slurm.time=0:01:00", "slurm.max_stalled_starts=1")
    cluster.drain(logs)
    job = job_ids()[0]
    assert job_ids() == [job] * 3, logs()
    assert cluster.field(job, "State") == "COMPLETED"
    assert len({record["env"]["SLURM_JOB_END_TIME"] for record in records()}) == 3


@pytest.mark.parametrize(("partition", "requeue"), [("grace", True), ("cancel", True), ("requeue", False)])
def test_a_preempted_run_saves_and_carries_on(cluster, submit, partition, requeue):
    submit("wait finish", f"slurm.partition={partition}", f"slurm.requeue={requeue}")
    job = first_job()
    cluster.preempt()
    cluster.drain(logs)
    assert saved(1), logs()
    assert [each == job for each in job_ids()] == [True, requeue], logs()
    assert cluster.field(job_ids()[1], "State") == "COMPLETED"
    assert [cluster.field(each, "MinMemory") for each in job_ids()] == ["13G", "13G"]  # as planned at submission


@pytest.mark.parametrize("flags", [[], ["--batch", "--signal=TERM"], ["--signal=TERM"]])
def test_a_cancelled_run_saves_and_stays_stopped(cluster, submit, flags):
    submit("wait finish")
    cluster.call("scancel", *flags, first_job())
    cluster.drain(logs)
    assert saved(1), logs()
    assert len(records()) == 1
    assert "The job was cancelled" in logs()


def test_scancel_during_a_grace_period_is_final(cluster, submit):
    Path("slow-disk").touch()
    submit("wait finish", "slurm.partition=grace")
    job = first_job()
    cluster.preempt()
    wait_for(lambda: cluster.field(job, "PreemptTime") != "N/A", logs)
    time.sleep(2.1)
    cluster.call("scancel", job)
    wait_for(lambda: "The job was cancelled" in logs(), logs)
    Path("slow-disk").unlink()
    cluster.drain(logs)
    assert len(records()) == 1


@pytest.mark.parametrize(("setup", "starts"), [("true", 1), ("false", 0)])
def test_a_crash_is_not_requeued(cluster, submit, setup, starts):
    submit("crash finish", f"slurm.setup=['{setup}']")  # the other node reports a saved stop
    [job] = cluster.queue()
    cluster.drain(logs)
    assert len(records()) == starts
    assert cluster.field(job, "State") == "FAILED"
    assert "the job is not requeued" in logs()


def test_a_run_that_makes_no_progress_is_given_up_until_it_is_submitted_again(cluster, submit):
    settings = ["slurm.max_stalled_starts=2", "slurm.requeue=false"]
    submit("stall stall finish", *settings)
    cluster.drain(logs)
    assert len(records()) == 2
    assert "still at step 0 after 2 starts" in logs()
    submit("stall stall finish", *settings)
    cluster.drain(logs)
    assert len(records()) == 3


def test_where_requeueing_is_forbidden_a_capped_chain_keeps_sbatchs_flags(cluster, local, monkeypatch):
    monkeypatch.setenv("PLAN", "deadline deadline deadline finish")
    flags = ["--no-requeue", "--nodes=2", "--gpus-per-node=fake:2", "--time=1", "--mem=300M", "--cpus-per-task=3"]
    flags += ["--account=lab", "--partition=cancel"]
    cluster.call("sbatch", *flags, SBATCH, *local, STAND_IN, *AWKWARD, "slurm.max_chained_jobs=3", env=None)
    cluster.drain(logs)

    assert len(set(job_ids())) == 3, logs()
    assert "the last of its slurm.max_chained_jobs=3" in logs()
    fields = ("NumNodes", "tres-per-node", "TimeLimit", "MinMemory", "NumCPUs", "Account", "Partition")
    first, *later = ([cluster.field(job, name) for name in fields] for job in job_ids())
    assert later == [first, first]
    given = records()[0]["arguments"]
    assert given[-3:-1] == AWKWARD
    assert records()[2]["arguments"][: len(given)] == given
