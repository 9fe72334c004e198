"""A real run on two nodes, interrupted twice."""

import ipaddress
import json
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.launching import BIN, train
from tests.slurm.cluster import wait_for
from trainer.resources.run_paths import checkpoint_paths

STEPS = 40
SETTINGS = [
    *("precision=fp32", "parallel=fsdp", "optim.lr=1e-3", "data.eval_fraction=0.02", "eval.every_steps=10"),
    *("train.batch_size=4", f"train.max_steps={STEPS}", "checkpoint.every_steps=5"),
]


def losses(run):
    history = json.loads(Path(run, "trainer_state.json").read_text())["log_history"]
    return [(entry["step"], name, entry[name]) for entry in history for name in ("loss", "eval_loss") if name in entry]


def test_a_preempted_and_signalled_job_ends_as_the_unbroken_run(cluster, local):
    def log():
        return "".join(path.read_text() for path in Path().glob("slurm-*.out"))

    def newest():
        return max(checkpoint_paths(Path("outputs/run")), default=0)

    def hold_ranks_after(step):
        """Freeze the run, so that it cannot end while SLURM makes up its mind."""
        wait_for(lambda: cluster.hurry() or newest() > step or not cluster.queue(), log)
        ranks = []
        for process in cluster.processes():
            with suppress(psutil.Error):
                if process.cmdline()[2:5] == ["-m", "trainer", "train"]:
                    process.suspend()
                    ranks.append(process)
        assert len(ranks) == 2, log()
        return ranks

    cluster.call(BIN / "trainer", "submit", *local, *SETTINGS, "slurm.nodes=2")
    [job] = cluster.queue()

    hold_ranks_after(0)
    sockets = [each for process in cluster.processes() for each in process.net_connections()]
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(listening) > 3 and all(ipaddress.ip_address(address).is_loopback for address in listening), listening
    cluster.preempt()  # SLURM wakes the ranks, then sends SIGTERM
    wait_for(lambda: cluster.field(job, "State") == "PENDING", log)
    first = newest()
    assert f"Stopped at step {first}, because SIGTERM" in log()

    ranks = hold_ranks_after(first)
    cluster.call("scancel", "--batch", "--signal=USR1", job)
    for rank in ranks:
        rank.resume()
    wait_for(lambda: cluster.field(job, "State") != "RUNNING", log)
    second = newest()
    assert f"Stopped at step {second}, because SIGUSR1" in log()
    cluster.drain(log)

    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("COMPLETED", "2"), log()
    assert 0 < first < second < STEPS
    assert f"at step {first} of {STEPS}" in log() and f"at step {second} of {STEPS}" in log()
    train([*local, *SETTINGS, f"run.dir={Path('unbroken').absolute()}"], ranks=2)
    assert len(losses("unbroken")) == STEPS + 5
    assert losses("outputs/run") == losses("unbroken")
    weights = [load_file(f"{run}/final/adapter_model.safetensors") for run in ("outputs/run", "unbroken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
