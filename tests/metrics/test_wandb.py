"""With the real client. Every address is a loopback port that the test holds."""

import json
import os
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tests.metrics.made_up import INFO, config_for, evaluation, read, step
from tests.metrics.wandb_server import Server
from trainer.metrics import Tracker
from trainer.metrics.segments import records

pytestmark = pytest.mark.usefixtures("no_report")

KEY = "0123456789abcdef" * 2 + "01234567"
AXIS = "train/global_step"


@pytest.fixture(autouse=True)
def server(tmp_path_factory, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
        monkeypatch.delenv(name)
    server, home = Server(), tmp_path_factory.mktemp("home")
    for name, value in {
        "HOME": home,
        "NETRC": home / "netrc",
        "WANDB_BASE_URL": server.url,
        "WANDB_API_KEY": KEY,
        "WANDB_ERROR_REPORTING": "false",
    }.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.shutdown()
    server.server_close()


def offline(folder, kind):
    files = folder.glob("wandb/offline-*/*.wandb")
    return [getattr(record, kind) for file in files for record, _ in records(file) if record.HasField(kind)]


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def offline_points(folder):
    return [values(history.item) for history in offline(folder, "history")]


def steps_of(points, name="train/loss"):
    return sorted(point[AXIS] for point in points if name in point)


def job(config, numbers, state=None, save_at=None):
    """Returns the state that a checkpoint holds."""
    with Tracker(config, INFO, state) as tracker:
        for number in numbers:
            tracker.step(step(number))
            if number % 3 == 0:
                tracker.evaluation(evaluation(number, 1 / number))
            if number == (save_at or numbers[-1]):
                state = json.loads(json.dumps(tracker.state_dict()))
    return state


def upload(folder, server):
    subprocess.run([sys.executable, "-m", "wandb", "sync", folder / "wandb"], check=True, timeout=120)
    (run,) = server.runs
    return server.history(run)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_offline_run_has_every_key_across_a_resume_and_uploads_as_one(tmp_path, server, caplog):
    config = config_for(
        tmp_path,
        wandb={"mode": "offline", "project": "tuning"},
        data={"path": "https://me:hunter2@example.com/a.jsonl?signature=s3cr3t"},
    )
    state = job(config, range(4, 7), job(config, range(1, 4)))
    assert not server.runs

    points = offline_points(tmp_path)
    assert steps_of(points) == [1, 2, 3, 4, 5, 6] and steps_of(points, "eval/loss") == [3, 6]
    for entry in read(tmp_path / "trainer_state.json")["log_history"]:
        section, number = "eval" if "eval_loss" in entry else "train", entry.pop("step")
        (point,) = [point for point in points if point[AXIS] == number and f"{section}/loss" in point]
        assert point["train/epoch"] == entry.pop("epoch")
        assert {name: point[f"{section}/{name.removeprefix('eval_')}"] for name in entry} == entry
    sections = {name.split("/")[0] for point in points for name in point if "/" in name}
    assert sections == {
        "train",
        "eval",
        "tokens",
        "throughput",
        "time",
        "memory",
        "time_by_rank",
        "memory_by_rank",
    }
    assert any(metric.glob_name == "*" and metric.step_metric == AXIS for metric in offline(tmp_path, "metric"))
    first, second = offline(tmp_path, "run")
    assert first.run_id == second.run_id == state["wandb_id"]
    described = values(first.config.update)
    assert described["optim"]["lr"] == 2e-4 and described["data_summary"]["records"] == 200

    assert f"wandb sync {tmp_path / 'wandb'}" in caplog.text
    assert [point[AXIS] for point in upload(tmp_path, server)] == [1, 2, 3, 3, 4, 5, 6, 6]
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] + server.uploads
    assert not any(secret in data for data in written for secret in (KEY.encode(), b"hunter2", b"s3cr3t"))


@pytest.mark.parametrize("points_kept", [None, 0, 1])
def test_segments_torn_by_a_kill_upload_as_one_run_with_no_gap(tmp_path, server, points_kept):
    config = config_for(tmp_path, wandb={"mode": "offline"})
    state = job(config, range(1, 4))
    note, earlier = (tmp_path / "wandb/run.json").read_bytes(), set(tmp_path.rglob("*.wandb"))
    state = job(config, range(4, 9), state, save_at=6)
    # As after a kill: no clean close was noted, and the file is empty or ends inside a record.
    (tmp_path / "wandb/run.json").write_bytes(note)
    (torn,) = set(tmp_path.rglob("*.wandb")) - earlier
    ends = [end for record, end in records(torn) if record.HasField("history")]
    os.truncate(torn, 0 if points_kept is None else ends[points_kept] - 20)
    job(config, range(7, 10), state)
    points = upload(tmp_path, server)
    assert [point[AXIS] for point in points] == [1, 2, 3, 3, 4, 5, 6, 6, 7, 8, 9, 9]


def test_online_a_kill_leaves_no_gap_and_repeated_steps_are_not_discarded(tmp_path, server):
    config = config_for(tmp_path, wandb={"project": "tuning"})
    state = job(config, range(1, 6))
    run = state["wandb_id"]
    # As after a kill: no clean close was noted, and only two steps had been uploaded.
    (tmp_path / "wandb/run.json").unlink()
    kept = server.lines(run)[:2]
    server.runs[run] = {"wandb-history.jsonl": dict(enumerate(kept)), "wandb-summary.json": {0: kept[-1]}}
    job(config, range(6, 8), state)
    assert steps_of(server.history(run)) == [1, 2, 3, 4, 5, 6, 7]
    job(config, range(6, 9), state)
    assert steps_of(server.history(run)) == [1, 2, 3, 4, 5, 6, 6, 7, 7, 8]
    assert list(server.runs) == [run] and not offline_points(tmp_path)


def test_a_restart_before_any_checkpoint_is_the_same_run_unless_the_config_changed(tmp_path):
    configs = [config_for(tmp_path, wandb={"mode": "offline"}, optim={"lr": lr}) for lr in (1e-4, 1e-4, 1e-5)]
    first, again, changed = (job(config, [1])["wandb_id"] for config in configs)
    assert first == again != changed


@pytest.mark.parametrize("fault", ["no key", "closed port", "WANDB_MODE"])
def test_it_falls_back_to_offline(tmp_path, server, monkeypatch, caplog, fault):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # held, but not listening
        if fault == "no key":
            monkeypatch.delenv("WANDB_API_KEY")
        elif fault == "closed port":
            monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        else:
            monkeypatch.setenv("WANDB_MODE", "offline")
        timeout = 2 if fault == "closed port" else 30
        job(config_for(tmp_path, wandb={"project": "tuning", "timeout_seconds": timeout}), [1, 2])
    assert steps_of(offline_points(tmp_path)) == [1, 2] and not server.runs
    assert ("Logging offline" in caplog.text) == (fault != "WANDB_MODE") and KEY not in caplog.text


def test_an_outage_that_lasts_to_the_end_leaves_the_points_offline(tmp_path, server, caplog):
    config = config_for(tmp_path, wandb={"project": "tuning", "timeout_seconds": 4})
    with Tracker(config, INFO) as tracker:
        wait_until(lambda: "/runs/" in caplog.text)
        server.down = True
        tracker.step(step(1))
    assert steps_of(offline_points(tmp_path)) == [1] and "wandb sync" in caplog.text


def test_training_outlives_wandbs_own_process(tmp_path, server, caplog):
    earlier = set(psutil.Process().children())
    with Tracker(config_for(tmp_path, wandb={"project": "tuning"}), INFO) as tracker:
        tracker.step(step(1))
        wait_until(lambda: "/runs/" in caplog.text)
        (service,) = [child for child in set(psutil.Process().children()) - earlier if "wandb" in child.name()]
        service.kill()
        tracker.step(step(2))
        tracker.step(step(3))
    assert steps_of(offline_points(tmp_path)) == [1, 2, 3]
    assert "wandb" not in {thread.name for thread in threading.enumerate()}
