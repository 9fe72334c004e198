import json
import math
import os
import re
import shutil
import subprocess
import time
from contextlib import chdir
from dataclasses import replace

import pytest

from tests.metrics.made_up import INFO, config_for, evaluation, healthy_loss, step
from tests.resume.kit import with_shadows
from trainer.cli import main
from trainer.config import dump_config
from trainer.metrics import RowLoss, Tracker
from trainer.metrics.report.runs import read_run

HOSTILE = "<img src=x onerror=alert(1)>$\\frac$ {{ 7*7 }} 学"
ESCAPED = "&lt;img src=x onerror=alert(1)&gt;$\\frac$ {{ 7*7 }} 学"


def write(path, document, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document), encoding=encoding)
    return path


def foreign_state(**names):
    log = [{"step": 0, "eval_loss": 1.9}]
    log += [{"step": n, "loss": healthy_loss(n), "grad_norm": 3.0, **names} for n in range(1, 61)]
    return {"global_step": 60, "max_steps": 60, "log_history": [*log, {"step": 60, "train_runtime": 9.0}]}


def report(tmp_path, *paths):
    main(["report", *map(str, paths), "-o", str(tmp_path / "page.html")])
    return (tmp_path / "page.html").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run with a spike, and the page as it stood at its checkpoint."""
    folder = tmp_path_factory.mktemp("run")
    config = config_for(folder, model={"path": HOSTILE}, data={"path": "https://me:hunter2@example.com/a"})
    (folder / "config.yaml").write_text(dump_config(config))
    elsewhere = with_shadows(tmp_path_factory.mktemp("working"))
    with chdir(elsewhere), Tracker(config, replace(INFO, total_steps=500)) as tracker:
        for number in range(1, 501):
            loss = 6.0 if number == 451 else healthy_loss(number)
            rows = [RowLoss(f"{HOSTILE}:3", HOSTILE, loss, 1), RowLoss("b:1", "b", loss, 1)]
            tracker.step(step(number, loss, rows=rows))
            if number == 20:
                tracker.evaluation(evaluation(20, 1.0))
                tracker.saved(0.5, 3)
        deadline = time.monotonic() + 300
        while not (folder / "report.html").exists():
            assert time.monotonic() < deadline
            time.sleep(0.1)
        shutil.copy(folder / "report.html", folder / "early.html")
    return folder


def test_the_page_is_refreshed_at_a_checkpoint_and_at_the_end(run):
    early, final = (run / "early.html").read_text(), (run / "report.html").read_text()
    assert "20 of 500" in early and "No findings." in early
    assert "500 of 500" in final and "The loss spiked to 6 at step 451" in final
    for part in ("Waiting for the slowest rank", "Saving", "rank 1", "Training loss by source", "494 (50%)"):
        assert part in final


def test_the_page_is_self_contained_and_users_text_stays_text(run):
    page = (run / "report.html").read_text()
    assert page.count(ESCAPED) == 4 and "<img" not in page and "<script" not in page
    assert not re.search(r'(href="|url\()(?!#)', page)
    assert "hunter2" not in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_with_no_network_shows_it(run, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}",
    ]
    shown = subprocess.run([*command, (run / "report.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert shown.stdout.count("<svg") == shown.stdout.count("<figure") == 12
    assert shown.stdout.count(ESCAPED) == 4 and "<img" not in shown.stdout


def test_runs_are_overlaid_with_only_the_settings_that_differ(tmp_path):
    for name, lr in (("a", 0.001), ("b", 0.002)):
        folder = write(tmp_path / name / "run" / "trainer_state.json", foreign_state()).parent
        (folder / "config.yaml").write_text(f"optim: {{lr: {lr}, name: adamw}}\nhf_token: secret-{name}\n")
    page = report(tmp_path, tmp_path / "a/run", tmp_path / "b/run/trainer_state.json")
    assert re.search("optim.lr</th><td>0.001</td><td>0.002</td>", page)
    assert "optim.name" not in page and "secret-" not in page
    loss_chart = page.split("<figure")[1]
    assert all(part in loss_chart for part in ("a/run", "b/run", "stroke: #2f7d5b", "stroke: #d9782d"))


def test_other_trainers_files(tmp_path, capsys):
    older = write(tmp_path / "older.json", foreign_state(**{"memory/max_mem_allocated(gib)": 61.5}), "utf-16")
    unfinished = tmp_path / "unfinished"
    write(unfinished / "checkpoint-9/trainer_state.json", {"log_history": []})
    write(unfinished / "checkpoint-60/trainer_state.json", foreign_state(learning_rate="1e-05"), "utf-8-sig")
    norms = [{"epoch": epoch, "steps": 15, "mean": 8.0, "max": 20.0, "clipped_steps": 15} for epoch in (0, 1)]
    metrics = write(tmp_path / "metrics.json", {"step_seconds": [3.0] * 30, "optimizer_steps": 30, "grad_norm": norms})
    broken = write(tmp_path / "nan.json", {"log_history": [{"step": 1, "loss": math.nan}]})
    page = report(tmp_path, older, unfinished, metrics, broken)
    assert "61.5 GiB" in page and "Every step was clipped (30 of 30)" in page
    assert read_run(unfinished).series["learning_rate"][60] == 1e-5
    said = capsys.readouterr().out
    assert "older.json: No findings." in said and "unfinished: No findings." in said
    assert "nan.json: Step 1 had a non-finite loss" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        ('{"log_history": [', "not valid JSON"),
        ("[1]", "neither log_history nor step_seconds"),
        ('{"log_history": [{"loss": 1}]}', "log_history.0: the entry has no step"),
        ('{"log_history": [{"step": 1, "loss": "1,5"}]}', "loss is '1,5', not a number"),
        ('{"step_seconds": "fast"}', "at step_seconds"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    if text:
        (tmp_path / "state.json").write_text(text)
    with pytest.raises(SystemExit, match=message) as stop:
        report(tmp_path, tmp_path / "state.json")
    assert "state.json" in str(stop.value)


def test_a_log_is_never_overwritten_by_the_page(tmp_path):
    state = write(tmp_path / "state.json", foreign_state())
    with pytest.raises(SystemExit, match=r"ends in \.html"):
        main(["report", "-o", str(state), str(state)])
    assert json.loads(state.read_text()) == foreign_state()
