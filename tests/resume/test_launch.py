"""Launchers, and ranks that start late, fail or collide."""

import functools
import os
import signal
import sys
import time
from contextlib import chdir

from tests.launching import BIN, ENTRY, Launcher, free_port, start_training, train, wait_for
from tests.resume import faults, kit
from tests.resume.faults import at
from trainer.distributed.stopping import STOPPED_EXIT_CODE as STOPPED

ENDLESS = ["train.max_steps=1000000", "data.eval_path=null", "parallel=fsdp"]


def wait_for_a_step(launcher):
    wait_for(lambda: "tokens/s" in launcher.output or launcher.process.poll() is not None)


def test_torchrun_saves_on_a_signal(job, run, monkeypatch, tmp_path):
    # As deepspeed does on several nodes. Only the ranks get it, since torchrun itself is not ours to protect.
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PWD:$PYTHONPATH" exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("PYTHON_EXEC", str(python))
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with chdir(kit.with_shadows(tmp_path)), Launcher(BIN / "torchrun", *options, ENTRY, *job, *ENDLESS) as torchrun:
        wait_for_a_step(torchrun)
        torchrun.process.terminate()
        torchrun.wait()
    (step,) = kit.steps_saved(run)
    assert f"Stopped at step {step}, because SIGTERM" in torchrun.output
    assert f"at step {step} of" in train([*job, *ENDLESS], before=faults.stop_after(1), code=STOPPED)


def test_our_own_launcher_runs_espalier_and_waits_for_the_save(job, run, monkeypatch, tmp_path):
    monkeypatch.chdir(kit.with_shadows(tmp_path))
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")  # torchrun's default, made too short for any save
    script = "import sys; from trainer.cli.ranks import launch; launch(sys.argv[1:], 2)"
    with Launcher(sys.executable, "-P", "-c", script, "train", *job, *ENDLESS) as launcher:
        wait_for_a_step(launcher)
        launcher.process.send_signal(signal.SIGUSR1)
        assert launcher.wait() == STOPPED
    (step,) = kit.steps_saved(run)
    assert launcher.output.splitlines()[-1].startswith(f"Stopped at step {step}, because SIGUSR1")


def test_the_deepspeed_launcher(job, run, unbroken):
    options = ["--num_accelerators=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    with Launcher(BIN / "deepspeed", *options, ENTRY, *job, "parallel=zero1") as deepspeed:
        assert deepspeed.wait() == 0, deepspeed.output
    assert "--local_rank=1" in deepspeed.output
    assert "zero1 on 2" in deepspeed.output
    assert abs(kit.history(run)[-1]["eval_loss"] / kit.history(unbroken())[-1]["eval_loss"] - 1) < 1e-5


def _start_late(seconds):
    time.sleep(seconds * (os.environ["RANK"] == "0"))


def test_a_late_rank_slow_tokenizing_and_a_slow_export_time_nothing_out(common, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slow = [
        at(place, faults.sleep(4), rank=0) for place in ("trainer.loop:load_corpus", "trainer.training.saver:export")
    ]
    before = faults.both(functools.partial(_start_late, 2), *slow)
    train([*common, "train.max_steps=1", "parallel.timeout_minutes=0.05"], 2, before)
    (folder,) = (tmp_path / "outputs").iterdir()
    assert (folder / "final" / "adapter_model.safetensors").exists()


def test_failed_tokenizing_ends_every_rank_with_one_message(job, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"messages": []}\n')
    elsewhere = at("trainer.loop:load_corpus", faults.hang, rank=0)
    output = train([*job, f"data.path={tmp_path / 'bad.jsonl'}"], 3, elsewhere, code=1)
    assert output.count("error") == output.count("bad.jsonl:1") == 1


def test_an_error_on_one_rank_ends_those_inside_a_collective(job, run):
    fault = at("trainer.learner.learner:Learner.optim_step", faults.crash, 6, rank=1)
    output = train([*job, "parallel=fsdp"], 3, fault, code=1)
    assert output.count("error on rank") == output.count("Traceback") == 1
    assert "error on rank 1" in output and "the fault that was planted" in output
    assert kit.steps_saved(run) == [4]


def test_a_diverged_run_names_its_rows_and_keeps_its_log(job, run):
    output = train([*job, "optim=sgd", "optim.lr=1e30", "optim.max_grad_norm=null", "adapter=none"], 2, code=1)
    assert output.count("error: The loss or gradient was not finite in 3 steps in a row") == 1
    assert "train.jsonl:" in output.splitlines()[-1]
    assert kit.metrics(run)["skipped_steps"] == 3


def _impatient():
    from trainer.training import run_folder as folder

    folder.LOCK_SECONDS = 0.2
    faults.no_weights()


def test_a_second_job_is_refused_and_a_killed_one_blocks_nobody(job, run, unbroken):
    with start_training(job, before=at(faults.STEP, faults.hang, 6)) as first:
        wait_for(lambda: "hanging" in first.output and kit.steps_saved(run))
        output = train(job, 2, _impatient, code=1)
        assert output.count(f"{run} is in use by another job (process {first.processes[0].pid} on") == 1
        assert first.running
    assert "at step 4 of 10" in train(job)
    kit.assert_identical(run, unbroken())
