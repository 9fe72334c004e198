import json

import datasets
import pytest
import torch
import trl

from tests import plain, tiny
from trainer.cli import main
from trainer.data import Steps, load_corpus
from trainer.training.reference import build_task

PAIRS = [(f"What is {n} + {n}?", f"It is {2 * n}.", f"It is surely {2 * n + 1}, I think.") for n in range(6)]


@pytest.fixture
def overrides(tmp_path):
    rows = [
        {
            "conversations": [{"from": "human", "value": q}],
            "chosen": {"from": "gpt", "value": good},
            "rejected": {"from": "gpt", "value": bad},
        }
        for q, good, bad in PAIRS
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    return ["objective=dpo", f"data.path={tmp_path}/pairs.json", f"cache.dir={tmp_path}/cache", "train.batch_size=6"]


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr("trainer.cli.ranks.configure", lambda config: None)


def test_the_loss_and_gradient_are_those_of_trl(tiny_model, overrides, tmp_path):
    folder = tiny_model("llama")
    learner = plain.learner(folder, *overrides, "adapter=none", "objective.beta=0.2")
    corpus = load_corpus(learner.config)
    task = build_task(learner, corpus, Steps(corpus, learner.config))
    for piece in learner.engine.masters().values():
        piece.values.add_(0.005 * torch.randn(len(piece.values), generator=torch.Generator().manual_seed(0)))
    records = list(corpus.train)
    work = task.pack(records, "train")
    output = learner.run(work.batch, task.objective.loss, 1 / sum(work.counts))
    (micro,) = work.batch.micro_batches
    prompt = (~records[0].samples[0].trained).sum()
    assert len(micro.forest.tokens) < sum(len(s.tokens) for r in records for s in r.samples) - len(records) * prompt

    policy = plain.Plain(folder, plain.weights(learner))
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    theirs = trl.DPOTrainer(
        policy.model,
        plain.load(folder),
        args=trl.DPOConfig(str(tmp_path / "trl"), beta=0.2, **options),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}]),
        processing_class=tiny.tokenizer(),
    )
    rows = [
        {
            "prompt_ids": good.tokens[~good.trained].tolist(),
            "chosen_ids": good.tokens[good.trained].tolist(),
            "rejected_ids": bad.tokens[bad.trained].tolist(),
        }
        for good, bad in (record.samples for record in records)
    ]
    expected = theirs.compute_loss(theirs.model, theirs.data_collator(rows))
    assert abs(expected.item() - 0.693) > 0.01  # or any two implementations would agree
    assert float(output.losses.mean()) == pytest.approx(expected.item(), rel=1e-4)
    assert plain.error(plain.gradient(learner), policy.gradient(expected)) < 1e-4


def test_a_run_starts_at_log_two_and_learns_the_preference(tiny_model, overrides, tmp_path):
    run = [f"model.path={tiny_model('llama')}", f"run.dir={tmp_path}/run", "train.epochs=4", "optim.lr=3e-3"]
    main(["train", *run, *overrides, "precision=fp32"])
    first, *_, last = json.loads((tmp_path / "run/trainer_state.json").read_text())["log_history"]
    assert first["loss"] == pytest.approx(0.693147, abs=1e-5)
    assert last["loss"] < 0.4
    assert last["rewards/accuracies"] == 1
