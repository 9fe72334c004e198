"""Calls that differ between two real ranks. One launch serves them all."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import plain
from tests.launching import Ranks
from trainer.api import Datum, Learner, UserError, load_config
from trainer.learner.losses import cross_entropy

DATA = plain.forest()[-3:]
DATA_DIFFERS = "the data differs between ranks 0 and 1. Give every rank the whole batch"


def changed(rank, **fields):
    """Rank 1's last datum has these fields, as functions of its tokens."""
    return [*DATA[:-1], replace(DATA[-1], **{name: make(DATA[-1].tokens) for name, make in fields.items() if rank})]


def sending(**fields):
    return lambda learner, rank, _: learner.forward_backward(changed(rank, **fields))


def shuffled(learner, seed):
    torch.manual_seed(seed)
    learner.forward(next(iter(torch.utils.data.DataLoader(plain.forest(), 4, shuffle=True, collate_fn=list))))


def either(*calls):
    return lambda learner, rank, folder: calls[rank](learner, folder)


def total(_, logprobs):
    return torch.cat(logprobs).sum()


# name -> (a rank's call, what both are told)
REFUSED = {
    "tokens": (sending(tokens=lambda x: x // 2), DATA_DIFFERS),
    "targets": (sending(targets=lambda x: x), DATA_DIFFERS),
    "weights": (sending(weights=lambda x: np.full(len(x), 2)), DATA_DIFFERS),
    "advantages": (sending(advantages=lambda x: x), DATA_DIFFERS),
    "logprobs": (sending(logprobs=lambda x: -x), DATA_DIFFERS),
    "order": (lambda learner, rank, _: learner.forward(DATA[:: 1 - 2 * rank]), DATA_DIFFERS),
    "data loader": (lambda learner, rank, _: shuffled(learner, rank), DATA_DIFFERS),
    "packed": (lambda learner, rank, _: learner.run(learner.pack(DATA[rank:]), cross_entropy, 1.0), DATA_DIFFERS),
    "one invalid": (sending(targets=lambda x: x + 999), "failed on rank 1, and not on all ranks: Datum 2: targets"),
    "one empty": (lambda learner, rank, _: learner.forward(DATA * rank), "on rank 0, and not on all ranks: The batch"),
    "both invalid": (lambda learner, *_: learner.forward([Datum([1], [999])]), "Datum 0: targets must be"),
    "loss": (
        lambda learner, rank, _: learner.forward_backward(DATA, ["cross_entropy", total][rank]),
        "the loss differs between ranks 0 and 1 (cross_entropy and a function)",
    ),
    "loss value": (
        lambda learner, rank, _: learner.forward_backward(DATA, lambda *given: total(*given) + rank),
        "In the loss function, the value differs",
    ),
    "loss gradient": (
        lambda learner, rank, _: learner.forward_backward(DATA, lambda _, x: (x[rank] - x[rank].detach()).sum()),
        "In the loss function, the gradient differs",
    ),
    "loss fails": (lambda learner, rank, _: learner.forward_backward(DATA, lambda *x: total(*x) * (1 / rank)), "zero"),
    "scale": (
        lambda learner, rank, _: learner.forward_backward(DATA, scale=1 + rank),
        "the scale differs between ranks 0 and 1 (1.0 and 2.0)",
    ),
    "learning rate": (lambda learner, rank, _: learner.optim_step(0.1 * rank), "the learning rate differs"),
    "no learning rate": (lambda learner, *_: learner.optim_step(float("nan")), "The learning rate is nan"),
    "forward": (
        either(lambda learner, _: learner.forward(DATA), lambda learner, _: learner.forward_backward(DATA)),
        "Rank 0 called forward, but rank 1 called forward_backward",
    ),
    "one saves": (
        either(lambda learner, folder: learner.save_state(folder / "one"), lambda learner, _: learner.optim_step()),
        "Rank 0 called save_state, but rank 1 called optim_step",
    ),
    "one exports": (
        either(lambda learner, folder: learner.export(folder / "one"), lambda learner, _: learner.forward(DATA)),
        "Rank 0 called export, but rank 1 called forward",
    ),
    "seed": (
        lambda learner, rank, _: Learner(
            load_config([f"model.path={learner.config.model.path}", f"train.seed={rank}"])
        ),
        "the train.seed differs between ranks 0 and 1 (0 and 1)",
    ),
}
REFUSED_LOADS = {
    "checkpoint": (lambda learner, rank, folder: learner.load_state(folder / str(rank)), "the checkpoint differs"),
    "one missing": (lambda learner, rank, folder: learner.load_state(folder / str(2 * rank)), "There is no checkpoint"),
}


def _try_all(model, folder):
    config = load_config([f"model.path={model}", "precision=fp32", "adapter.dropout=0.2", "parallel=fsdp"])
    learner = Learner(config)
    twin, rank, told = Learner(config, learner.world), learner.world.rank, {}

    def attempt(cases):
        for name, (call, _) in cases.items():
            with pytest.raises((UserError, ZeroDivisionError)) as raised:
                call(learner, rank, folder)
            told[name] = str(raised.value)

    for step in range(2):
        learner.forward_backward(DATA), twin.forward_backward(DATA)
        attempt(REFUSED)
        learner.optim_step(0.1), twin.optim_step(0.1)
        learner.save_state(folder / str(step))
    attempt(REFUSED_LOADS)

    # Neither other number types nor a loss's rounding are a difference, and the advice works.
    learner.forward(changed(rank, tokens=lambda x: x.tolist(), weights=lambda x: torch.ones(len(x), dtype=torch.int8)))
    learner.forward(DATA, lambda *given: total(*given) * (1 + 1e-6 * rank))
    shuffled(learner, 0)
    told["unchanged"] = all(
        map(torch.equal, plain.weights(learner).values(), plain.weights(twin).values(), strict=True)
    )
    (folder / f"rank{rank}.json").write_text(json.dumps(told))


@pytest.fixture(scope="module")
def told(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    with Ranks(2, _try_all, tiny_model("llama"), folder) as job:
        assert job.wait() == [0, 0], job.output
    assert not (folder / "one").exists()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", REFUSED | REFUSED_LOADS)
def test_both_ranks_are_told_what_differs(told, name):
    for messages in told:
        assert (REFUSED | REFUSED_LOADS)[name][1] in messages[name]


def test_a_refused_call_leaves_weights_gradient_and_dropout_as_they_were(told):
    assert [messages["unchanged"] for messages in told] == [True, True]
