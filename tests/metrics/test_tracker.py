import json
import math
import sys
from dataclasses import replace

import pytest

from tests.metrics.made_up import GIB, INFO, config_for, evaluation, read, step
from trainer.metrics import RankStats, RowLoss, Tracker

pytestmark = pytest.mark.usefixtures("no_report")


def history(folder):
    return read(folder / "trainer_state.json")["log_history"]


def test_every_metric_has_its_defined_value(tmp_path):
    with Tracker(config_for(tmp_path), INFO) as tracker:
        tracker.evaluation(evaluation(0, 2.0))
        tracker.step(step(1))
        tracker.step(step(2, 1.0))
    scored, _, trained = history(tmp_path)
    by_rank = {
        "max_allocated": (40, 41),
        "max_active": (42, 43),
        "device_reserved": (50, 50),
        "host_rss": (4, 5),
    }
    assert trained == {
        "step": 2,
        "epoch": 0.04,
        "loss": 1.0,
        "ppl": math.e,
        "grad_norm": 0.5,
        "learning_rate": 1e-4,
        "tokens/trainable": 2000,
        "tokens/total": 8000,
        "tokens/computed": 6000,
        "tokens/train_per_sec_per_gpu": 250,
        "throughput/tokens_per_sec_per_gpu": 1000,
        "throughput/tflops_per_gpu": 494.5,
        "throughput/utilisation": 0.5,
        "time/step": 2,
        "time/data": 0.1,
        "time/compute": 1.5,
        "time/wait": 0.2,
        "time/optimizer": 0.1,
        "time/rank0/busy": 1.7,
        "time/rank1/busy": 1.7,
        **{f"memory/{name} (GiB)": sizes[1] for name, sizes in by_rank.items()},
        **{f"memory/rank{r}/{name} (GiB)": sizes[r] for name, sizes in by_rank.items() for r in (0, 1)},
    }
    assert {name: value for name, value in scored.items() if "memory" not in name} == {
        "step": 0,
        "epoch": 0,
        "eval_loss": 2,
        "eval_ppl": math.exp(2),
        "eval_runtime": 4,
        "eval_samples_per_second": 2,
        "eval_steps_per_second": 0.5,
    }
    assert scored["memory/max_allocated (GiB)"] == 20


def test_a_cpu_run_has_host_memory_only(tmp_path):
    info = replace(INFO, device="cpu", device_name="cpu", device_bytes=None, world_size=1)
    with Tracker(config_for(tmp_path), info) as tracker:
        tracker.step(step(1, ranks=[RankStats(host_rss=GIB)]))
    (entry,) = history(tmp_path)
    assert {name for name in entry if "memory" in name} == {
        "memory/host_rss (GiB)",
        "memory/rank0/host_rss (GiB)",
    }
    assert "throughput/utilisation" not in entry


def test_sources_and_an_objectives_own_metrics(tmp_path):
    rows = [RowLoss("a:1", "a", 3, 1), RowLoss("a:2", "a", 5, 3), RowLoss("b:1", "b", 1, 2)]
    info = replace(INFO, data={"sources": [{"name": "a"}, {"name": "b"}]})
    with Tracker(config_for(tmp_path, objective={"name": "dpo"}), info) as tracker:
        tracker.step(step(1, rows=rows, extra={"rewards/accuracies": 0.75}))
        tracker.step(step(2, rows=rows[:1]))
        tracker.evaluation(evaluation(2, 1.5, rows=rows, extra={"rewards/accuracies": 0.5}))
    mixed, alone, scored = history(tmp_path)
    assert (mixed["loss/a"], mixed["loss/b"], mixed["rewards/accuracies"]) == (2, 0.5, 0.75)
    assert alone["loss/a"] == 3 and "loss/b" not in alone
    assert (scored["eval_loss/b"], scored["eval_rewards/accuracies"]) == (0.5, 0.5)
    assert "ppl" not in mixed and "eval_ppl" not in scored


def test_transformers_reads_the_state_and_the_metrics_add_up(tmp_path):
    from transformers import TrainerState

    with Tracker(config_for(tmp_path, eval={"every_steps": 1, "patience": 3}), INFO) as tracker:
        for number in range(1, 53):
            tracker.step(step(number, grad_norm=3.0 if number == 51 else 0.5))
        tracker.evaluation(evaluation(52, 0.7))
        (tmp_path / "checkpoint-52").mkdir()
        tracker.saved(0.25, 8.0)
        tracker.snapshot(52, tmp_path / "snapshot-52")
        tracker.exported(1.5)
    state = TrainerState.load_from_json(tmp_path / "trainer_state.json")
    assert (state.global_step, state.max_steps, state.num_train_epochs, state.epoch) == (52, 100, 2, 1.04)
    assert (state.best_global_step, state.best_metric) == (52, 0.7)
    assert state.best_model_checkpoint == str(tmp_path / "checkpoint-52")
    expected = {
        "records_seen": 208,
        "requested_records": 400,
        "truncated_records": 3,
        "rejected_records": 10,
        "optimizer_steps": 52,
        "forward_tokens": 156_000,
        "step_seconds": [2.0] * 52,
        "optimizer_seconds": pytest.approx(5.2),
        "resume_seconds": [0.25],
        "resume_write_seconds": [8.0],
        "world_size": 2,
        "backbone_save_seconds": 1.5,
        "snapshots": [{"step": 52, "path": str(tmp_path / "snapshot-52")}],
        "grad_norm": [
            {"epoch": 0, "steps": 50, "mean": 0.5, "max": 0.5, "clipped_steps": 0},
            {"epoch": 1, "steps": 2, "mean": 1.75, "max": 3.0, "clipped_steps": 1},
        ],
        "weights": "lora",
        "peak_device_bytes": 41 * GIB,
        "peak_rss_bytes": 5 * GIB,
        "device": "cuda",
        "dtype": "bf16",
        "batch": 4,
        "utilisation": pytest.approx(0.5),
        "time_seconds": pytest.approx(
            {
                "data": 5.2,
                "compute": 78,
                "wait": 10.4,
                "optimizer": 5.2,
                "other": 5.2,
                "evaluation": 4,
                "saving": 1.75,
            }
        ),
    }
    metrics = read(tmp_path / "training_metrics.json")
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["wall_seconds"] > 0


def test_non_finite_values_leave_valid_json(tmp_path):
    with Tracker(config_for(tmp_path), INFO) as tracker:
        tracker.step(step(1, math.nan, grad_norm=math.nan, skipped=True))
        tracker.step(step(2, grad_norm=math.inf, skipped=True))
        assert tracker.totals.skipped_in_a_row == 2
        tracker.step(step(3, 1000.0))
        assert tracker.totals.skipped_in_a_row == 0
        tracker.evaluation(evaluation(3, math.nan))
        assert tracker.totals.best_step is None
        json.dumps(tracker.state_dict(), allow_nan=False)
    first, second, third, scored = history(tmp_path)
    assert first["loss"] is second["grad_norm"] is third["ppl"] is scored["eval_loss"] is None
    metrics = read(tmp_path / "training_metrics.json")
    assert (metrics["optimizer_steps"], metrics["skipped_steps"], third["skipped_steps"]) == (1, 2, 2)


def test_patience_needs_a_gain_above_the_threshold_and_survives_a_resume(tmp_path):
    config = config_for(tmp_path, eval={"every_steps": 1, "patience": 2, "threshold": 0.1})
    state, seen = None, []
    for number, loss in enumerate([2.0, 2.1, 1.5, 1.45, 1.6]):
        with Tracker(config, INFO, state) as tracker:
            tracker.evaluation(evaluation(number, loss))
            state = tracker.state_dict()
        seen.append((tracker.totals.best_step, tracker.should_stop, tracker.totals.last_eval_step))
    assert seen == [(0, False, 0), (0, False, 1), (2, False, 2), (3, False, 3), (3, True, 4)]


def test_a_non_finite_evaluation_neither_spends_nor_renews_patience(tmp_path):
    seen = []
    with Tracker(config_for(tmp_path, eval={"every_steps": 1, "patience": 2}), INFO) as tracker:
        for number, loss in enumerate([math.nan, math.nan, 2.0, 2.1, math.nan, math.inf, -math.inf, 2.2]):
            tracker.evaluation(evaluation(number, loss))
            seen.append((tracker.totals.best_step, tracker.should_stop))
    assert seen == [(None, False)] * 2 + [(2, False)] * 5 + [(2, True)]


def test_a_resumed_run_writes_the_unbroken_runs_files(tmp_path):
    def train(tracker, numbers):
        for number in numbers:
            tracker.step(step(number, 9.0 if number == 33 else None))
            if number % 10 == 0:
                tracker.evaluation(evaluation(number, 1 + abs(number - 30) / 1000))

    def written():
        metrics = read(tmp_path / "training_metrics.json")
        return read(tmp_path / "trainer_state.json"), metrics | {"wall_seconds": None}

    checkpoint = tmp_path / "checkpoint-30"
    checkpoint.mkdir()
    with Tracker(config_for(tmp_path), INFO) as tracker:
        train(tracker, range(1, 31))
        state = tracker.state_dict()
        text = json.dumps(state)
        train(tracker, range(31, 35))
        tracker.saved(0.5, 4.0)
        train(tracker, range(35, 61))
    unbroken = written()
    with Tracker(config_for(tmp_path), INFO, state) as tracker:
        assert tracker.last_save_seconds == 4.5
        train(tracker, range(31, 61))
    assert json.dumps(state) == text
    assert written() == unbroken
    assert unbroken[0]["best_model_checkpoint"] == str(checkpoint)


def test_a_long_run_on_many_ranks_keeps_a_bounded_number_of_rank_figures(tmp_path):
    with Tracker(config_for(tmp_path), replace(INFO, total_steps=100_000, world_size=64)) as tracker:
        for number in range(1, 301):
            tracker.step(step(number, ranks=[RankStats(host_rss=GIB)] * 64))
    entries = history(tmp_path)
    assert [entry["step"] for entry in entries if "memory/rank63/host_rss (GiB)" in entry] == [1, 128, 256]
    assert all("memory/host_rss (GiB)" in entry for entry in entries)


def test_other_ranks_decide_the_same_and_are_silent(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RANK", "1")
    with Tracker(
        config_for(tmp_path, eval={"every_steps": 1, "patience": 1}, wandb={"mode": "offline"}), INFO
    ) as tracker:
        tracker.evaluation(evaluation(0, 1.0))
        tracker.step(step(1, math.nan, skipped=True))
        tracker.evaluation(evaluation(1, 2.0))
        tracker.saved(1, 2)
    assert tracker.should_stop and tracker.last_save_seconds == 3
    assert not caplog.text and not list(tmp_path.iterdir())


def test_files_are_written_after_an_error_and_nothing_else_by_default(tmp_path):
    with pytest.raises(ZeroDivisionError), Tracker(config_for(tmp_path), INFO) as tracker:
        tracker.step(step(1))
        raise ZeroDivisionError
    assert len(history(tmp_path)) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"trainer_state.json", "training_metrics.json"}


def test_a_failed_write_keeps_the_earlier_file_and_stops_nothing(tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(28, "No space left on device")

    with Tracker(config_for(tmp_path), INFO) as tracker:
        tracker.step(step(1))
    monkeypatch.setattr("os.fsync", full)
    with Tracker(config_for(tmp_path), INFO, tracker.state_dict()) as tracker:
        tracker.step(step(2))
        tracker.saved(1, 1)
    assert len(history(tmp_path)) == 1 and "No space left" in caplog.text
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_loss_speed_and_time_left(tmp_path, capsys, caplog, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with Tracker(config_for(tmp_path), INFO) as tracker:
        tracker.step(step(1, 1.25))
    shown = capsys.readouterr().err if terminal else caplog.text
    assert "1/100" in shown and "loss 1.2500  norm 0.5  2,000 tokens/s  03:18 left" in shown
    assert ("\r" in shown) == terminal
