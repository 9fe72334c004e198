import math
import random
from dataclasses import replace

import pytest

from tests.metrics.made_up import GIB, INFO, config_for, evaluation, rank, read, step
from trainer.metrics import RowLoss, Tracker


@pytest.fixture
def findings(tmp_path, no_report):
    def run(make_step=step, evaluations=(), info=INFO, steps=100, **sections):
        scores = iter(evaluations)
        with Tracker(config_for(tmp_path, **sections), info) as tracker:
            for number in range(1, steps + 1):
                tracker.step(make_step(number))
                if number % 10 == 0 and (loss := next(scores, None)):
                    tracker.evaluation(evaluation(number, loss))
        return read(tmp_path / "training_metrics.json")["findings"]

    return run


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_noisy_run_has_none(findings, seed):
    noise = random.Random(seed)

    def noisy(number):
        ranks = [
            rank(compute=noise.uniform(1, 2), allocated=int(noise.uniform(50, 70) * GIB), reserved=79 * GIB)
            for _ in range(2)
        ]
        loss = (0.6 + 2 * 0.9**number) * noise.lognormvariate(0, 0.12)
        return step(number, loss, grad_norm=30.0 if number < 6 else 0.4, ranks=ranks)

    assert findings(noisy, [1.2, 0.9, 0.8, 0.81, 0.815, 0.79, 0.86, 0.78], steps=1000) == []


def test_clipping_is_judged_on_the_whole_run(findings, caplog):
    (found,) = findings(lambda number: step(number, grad_norm=4.0))
    assert found["text"].startswith("Every step was clipped (100 of 100)")
    assert caplog.text.count("was clipped") == 1
    assert findings(lambda number: step(number, grad_norm=4.0 if number < 30 else 0.5)) == []
    assert findings(lambda number: step(number, grad_norm=4.0), optim={"max_grad_norm": None}) == []


def test_a_spike_names_its_rows_as_plain_text(findings, caplog):
    rows = [
        RowLoss("fine:1", "a", 70, 100),
        RowLoss("bad\x1b[2J:7", "a", 900, 100),
        RowLoss("none", "a", 0, 0),
    ]
    (found,) = findings(lambda number: step(number, 4.85, rows=rows) if number == 70 else step(number))
    assert (found["kind"], found["step"], found["rows"]) == ("spike", 70, ["bad\x1b[2J:7 (loss 9)"])
    assert r"bad\x1b[2J:7" in caplog.text and found["advice"] in caplog.text


def test_a_loss_that_stays_up_is_one_spike(findings):
    assert [found["step"] for found in findings(lambda n: step(n, 5.0 if n >= 70 else None))] == [70]


def test_a_skipped_step_names_its_non_finite_rows(findings):
    rows = [RowLoss("fine:1", "a", 70, 100), RowLoss("bad:7", "a", math.nan, 100)]
    (found,) = findings(lambda n: step(n, math.nan, rows=rows, skipped=True) if n == 5 else step(n))
    assert (found["kind"], found["rows"]) == ("skipped", ["bad:7"])


def test_overfitting_needs_a_lasting_rise_and_a_falling_training_loss(findings):
    rising = [1.0, 0.9, 0.95, 1.0, 1.1]
    (found,) = findings(evaluations=rising)
    assert "from 0.9 at step 20 to 1 at step 40" in found["text"]
    assert findings(evaluations=[*rising, 0.85]) == []
    assert findings(lambda number: step(number, 1 + number / 1000), rising) == []


def test_a_slow_rank(findings):
    (found,) = findings(lambda number: step(number, ranks=[rank(), rank(), rank(compute=2.3), rank()]))
    assert found["text"].startswith("Rank 2 took 1.50 times as long")


def test_memory_close_to_full(findings):
    (found,) = findings(lambda number: step(number, ranks=[rank(), rank(active=78 * GIB)]))
    assert "78.0 of 80.0 GiB" in found["text"]


@pytest.mark.parametrize(
    ("field", "gib_a_step", "steps", "kind"),
    [
        ("allocated", 0.1, 100, "device_creep"),
        ("allocated", 0.002, 2000, "device_creep"),
        ("host_rss", 0.1, 100, "host_creep"),
    ],
)
def test_creeping_memory(findings, field, gib_a_step, steps, kind):
    def leaking(number):
        size = 20 + gib_a_step * number + number % 3 if field == "allocated" else 4 + gib_a_step * number
        return step(number, ranks=[rank(**{field: int(size * GIB)})])

    assert [found["kind"] for found in findings(leaking, steps=steps)] == [kind]


def test_a_fallback_kernel_matters_on_a_gpu_only(findings):
    info = replace(INFO, kernels={"attention": "flash-attn", "delta": "reference"})
    (found,) = findings(info=info)
    assert found["text"].endswith("for: delta.")
    assert findings(info=replace(info, device="cpu")) == []
