import pytest
import torch
import transformers

from trainer.config.schema import OptimConfig
from trainer.training.step import learning_rate


@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        ("cosine", "cosine", {}),
        ("linear", "linear", {}),
        ("constant", "constant_with_warmup", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 6, "decay_type": "linear"}),
    ],
)
@pytest.mark.parametrize("warmup", [0, 5])
def test_rates_are_those_of_transformers(schedule, name, options, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=4e-5)
    theirs = transformers.get_scheduler(name, optimizer, warmup, 56, scheduler_specific_kwargs=options)
    config = OptimConfig(lr=4e-5, schedule=schedule, warmup_steps=warmup)
    for step in range(1, 57):
        assert learning_rate(config, step, 56) == pytest.approx(theirs.get_last_lr()[0], rel=1e-9)
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("peak", "warmup", "total", "step", "logged"),
    [
        (4e-5, 5, 56, 1, 0.0),
        (4e-5, 5, 56, 7, 3.9962066574740886e-05),
        (4e-5, 5, 56, 56, 3.793342525911792e-08),
        (7e-6, 2, 71, 71, 3.627142236453551e-09),
        (2e-5, 500, 5000, 1001, 1.9396926207859085e-05),
    ],
)
def test_rates_that_real_runs_of_other_trainers_logged(peak, warmup, total, step, logged):
    assert learning_rate(OptimConfig(lr=peak, warmup_steps=warmup), step, total) == pytest.approx(logged, rel=1e-9)
