"""A run that was stopped ends as one that was not."""

import functools
import json
import signal
import time

import pytest
import torch

from tests.launching import train
from tests.resume import faults, kit
from tests.resume.faults import at, stop_after
from trainer.checkpoint.store import Checkpoint
from trainer.distributed.stopping import STOPPED_EXIT_CODE as STOPPED


def test_stopped_in_the_second_epoch(job, run, unbroken):
    output = train(job, before=stop_after(7), code=STOPPED)
    assert "Stopped at step 7, because SIGTERM was received" in output
    assert kit.state(run)["global_step"] == kit.steps_saved(run)[-1] == 7
    assert not (run / "final").exists()

    assert "at step 7 of 10" in train(job)
    kit.assert_identical(run, unbroken())
    assert len({entry["loss"] for entry in kit.history(run) if "loss" in entry}) == 10
    assert kit.metrics(run)["records_seen"] == 44


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, "parallel=fsdp adapter.dropout=0.3"),
        (2, "parallel=ddp adapter=none"),
        (3, "parallel=zero3 adapter=none"),
        (2, "parallel=zero2 adapter.dropout=0.3"),
        (1, "optim=adamw8bit adapter=none"),
        (4, "parallel=hsdp parallel.shard_size=2 parallel.offload=optimizer"),
        (2, "parallel=fsdp parallel.offload=all parallel.recompute=all parallel.offload_activations=on adapter=qlora"),
        (2, "parallel=zero1 parallel.offload=optimizer adapter.embeddings=all"),
        (2, "parallel=zero3 parallel.offload=all adapter.token_ids=[3,70]"),
    ],
)
def test_the_same_set_up_is_bit_identical_in_bf16(job, run, unbroken, ranks, settings):
    settings = ["precision=bf16", *settings.split()]
    train([*job, *settings], ranks, stop_after(3), STOPPED)
    train([*job, *settings], ranks)
    kit.assert_identical(run, unbroken(*settings, ranks=ranks))


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_moved_from_fsdp_to_zero3_to_one_process(job, run, unbroken, adapter):
    job = [*job, f"adapter={adapter}"]
    train([*job, "parallel=fsdp"], 2, stop_after(3), STOPPED)
    assert "zero3 on 3" in train([*job, "parallel=zero3", "packing=flat"], 3, stop_after(4), STOPPED)
    assert "at step 7 of 10" in train([*job, "packing.tokens=128"])

    whole = unbroken(f"adapter={adapter}") if adapter == "none" else unbroken()
    assert kit.history(run) == [pytest.approx(entry, rel=1e-4) for entry in kit.history(whole)]
    ours, theirs = kit.tensors(run), kit.tensors(whole)
    assert max((ours[key] - x).norm() / x.norm() for key, x in theirs.items()) < 1e-4


def test_dropout_goes_on_with_another_rank_count(job, run):
    job = [*job, "adapter.dropout=0.3", "checkpoint.keep=9"]
    train(job, 1, stop_after(3), STOPPED)
    train(job, 2, stop_after(2), STOPPED)
    states = [each["cpu"] for step in (3, 5) for each in Checkpoint(run / f"checkpoint-{step}").contents["random"]]
    assert len(set(states)) == len(states) == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_one_worker_saves_all_at_one_step(job, run, number):
    output = train([*job, "parallel=fsdp"], 2, stop_after(3, number, rank=1), STOPPED)
    assert f"Stopped at step 3, because {number.name} was received" in output
    assert kit.steps_saved(run) == [3]
    assert all(x.isfinite().all() for x in kit.tensors(run).values())


@pytest.mark.parametrize(("chunk", "step"), [(3, 4), (7, 10)])
def test_a_signal_during_evaluation(job, run, unbroken, chunk, step):
    in_first_chunk = at("trainer.training.task:Work.rows", faults.send(signal.SIGTERM), step + chunk, rank=1)
    train(job, 2, in_first_chunk, STOPPED)
    assert kit.steps_saved(run)[-1] == step
    assert "eval_loss" not in kit.history(run)[-1]

    train(job, 2)
    kit.assert_identical(run, unbroken(ranks=2))
    assert kit.state(run)["best_model_checkpoint"] == str(run / "checkpoint-10")


def test_a_signal_with_nothing_to_save_ends_the_job_at_once(job, run):
    stuck = faults.both(faults.send(signal.SIGUSR1), faults.hang)
    output = train(job, 2, at("trainer.loop:load_corpus", stuck, rank=1), STOPPED)
    assert output.count("Stopped with nothing new to save, because SIGUSR1 was received") == 1
    assert not kit.steps_saved(run)


def _saves_take(seconds):
    from trainer.metrics import Tracker

    Tracker.last_save_seconds = property(lambda self: seconds if self._saves.resume_seconds else None)


def test_the_margin_before_the_time_limit_follows_the_save_time(job, run):
    job, limit = [*job, "checkpoint.every_steps=1"], str(time.time() + 3600)
    output = train(job, 2, functools.partial(_saves_take, 2000), STOPPED, SLURM_JOB_END_TIME=limit)
    assert "because the job's time limit" in output
    assert kit.steps_saved(run)[-1] == kit.state(run)["global_step"] <= 2
    train(job, 2, SLURM_JOB_END_TIME=limit)


def test_speed_is_unchanged_by_a_resume(job, run):
    train(job, before=stop_after(7), code=STOPPED)
    train(job)
    entries = [entry for entry in kit.state(run)["log_history"] if "loss" in entry]
    targets = torch.tensor([0] + [entry["tokens/trainable"] for entry in entries]).diff().tolist()
    seconds = [count / entry["tokens/train_per_sec_per_gpu"] for count, entry in zip(targets, entries, strict=True)]
    assert seconds == pytest.approx(kit.metrics(run)["step_seconds"], rel=0.01, abs=1e-4)


def test_the_date_is_the_runs_own(job, run, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text(
        "{{ strftime_now('%d %b %Y') }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    job = [*job, f"data.chat_template={template}"]
    train([*job, "data.date=2001-02-03"], before=stop_after(3), code=STOPPED)
    assert "data.date was" in train([*job, "data.date=2001-02-04"], code=1)
    train(job)
    assert "2001-02-03" in (run / "config.yaml").read_text()


def test_dpo_keeps_the_reference_it_began_with(job, run, tmp_path, unbroken):
    start = tmp_path / "start"
    start.symlink_to(unbroken() / "final")
    pairs = kit.write_chats(tmp_path / "pairs.jsonl", 22, pairs=True)
    settings = ["objective=dpo", f"data.path={pairs}", "data.eval_path=null", f"train.init_from={start}"]
    whole = unbroken(*settings)
    assert kit.history(whole)[0]["loss"] == pytest.approx(0.693147, abs=1e-5)  # the policy is its own reference

    scoring = at("trainer.training.reference:answer_logprobs", faults.send(signal.SIGTERM), 2)
    train([*job, *settings], before=scoring, code=STOPPED)
    crashing = at("trainer.training.reference:answer_logprobs", faults.crash, 2)
    assert "Scoring 12 pairs" in train([*job, *settings, "checkpoint.every_minutes=1e-9"], before=crashing, code=1)
    assert "Scoring 7 pairs" in train([*job, *settings], before=stop_after(3), code=STOPPED)
    start.unlink()
    assert "Scoring" not in train([*job, *settings])
    kit.assert_identical(run, whole)


def test_a_finished_run_is_left_alone_and_can_be_extended(job, run, unbroken):
    job = [*job, "optim.schedule=constant"]
    train([*job, "train.epochs=1"])
    files = {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}
    assert "finished already" in train([*job, "train.epochs=1"], before=faults.no_weights)
    assert "train.epochs was 1 and is now 2. Add train.extend=true" in train(job, before=faults.no_weights, code=1)
    assert "5 steps done" in train([*job, "train.max_steps=3", "train.extend=true"], code=1)
    assert all(path.read_bytes() == content for path, content in files.items())

    train([*job, "train.extend=true"], before=stop_after(2), code=STOPPED)
    train(job)
    name = "adapter_model.safetensors"
    assert (run / "snapshot-5" / name).read_bytes() == files[run / "final" / name]
    assert (run / "final" / name).read_bytes() == (unbroken("optim.schedule=constant") / "final" / name).read_bytes()
    assert json.loads((run / "finished.json").read_text())["step"] == 10
