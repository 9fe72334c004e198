"""DPO's reference: that it cancels the policy's rounding, and what becomes of its file."""

import math
import shutil
import signal

import numpy as np
import pytest

from tests import plain, tiny
from tests.launching import train
from tests.resume import faults, kit
from trainer.data import Steps, load_corpus
from trainer.distributed.stopping import STOPPED_EXIT_CODE as STOPPED
from trainer.training.reference import build_task, is_scored
from trainer.training.reference_scores import DamagedScores, ReferenceScores
from trainer.training.step import Run, evaluate


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return [
        "objective=dpo",
        f"data.path={kit.write_chats(folder / 'train.jsonl', 6, pairs=True)}",
        f"data.eval_path={kit.write_chats(folder / 'eval.jsonl', 4, seed=1, pairs=True)}",
        f"cache.dir={folder / 'cache'}",
        "train.batch_size=3",
        "train.epochs=2",
        "precision=bf16",
    ]


def unchanged_losses(learner, kept=None):
    """Each pair's loss in each step at a learning rate of 0, and in an evaluation."""
    corpus = load_corpus(learner.config)
    steps = Steps(corpus, learner.config)
    task = build_task(learner, corpus, steps, kept)
    run = Run(task, task.stored_steps(steps), corpus, steps)
    records = [*map(run.step, range(1, steps.total + 1)), evaluate(run.task, corpus, 0)]
    assert all(record.grad_norm > 0 for record in records[:-1])
    return np.array([row.loss for record in records for row in record.rows])


@pytest.mark.parametrize(
    ("name", "changes", "overrides"),
    [
        ("llama", {}, "adapter.dropout=0.3 precision=fp32"),
        ("gpt2", {"attn_pdrop": 0.1, "resid_pdrop": 0.1}, ""),
        ("llama", {"attention_dropout": 0.1}, "adapter=none"),
        ("llama", {}, ""),
        ("qwen3_5", {}, "packing.tokens=64"),  # pairs are split, and take two passes
        ("llama", {}, "precision=fp8 adapter=none"),
        ("llama", {}, "compile=on parallel.recompute=1"),
    ],
)
def test_unchanged_weights_give_log_two_in_every_epoch_and_evaluation(pairs, tmp_path, name, changes, overrides):
    learner = plain.learner(tiny.save_model(name, tmp_path, **changes), *pairs, "optim.lr=0", *overrides.split())
    assert unchanged_losses(learner) == pytest.approx([math.log(2)] * 16, abs=2e-5)


def test_a_file_with_one_score_for_each_pair_still_serves(pairs, tiny_model, tmp_path):
    """Earlier releases stored these."""
    learner, kept = plain.learner(tiny_model("llama"), *pairs), tmp_path / "reference.npz"
    corpus, stored = load_corpus(learner.config), {"train": -np.arange(12.0).reshape(6, 2), "eval": -np.ones((4, 2))}
    steps = Steps(corpus, learner.config)
    np.savez(kept, **stored)
    assert is_scored(learner.config, corpus, steps, kept)
    work = build_task(learner, corpus, steps, kept).pack(steps.records(4), "train")
    totals = [float(part.sum()) for part in work.batch.targets.logprobs.split(work.batch.counts)]
    assert totals == pytest.approx(stored["train"][steps.indices(4)].flatten(), abs=1e-5)

    stored["train"][5] = np.nan
    np.savez(kept, **stored)
    assert not is_scored(learner.config, corpus, steps, kept)


def test_no_cut_and_no_flipped_bit_is_misread(tmp_path):
    """The arrays are longer than what zipfile reads ahead, so NumPy alone could stop short of their checksums."""
    rng, path = np.random.default_rng(0), tmp_path / "reference.npz"
    scores = ReferenceScores({"train": rng.normal(size=(300, 2)), "eval": np.empty((0, 2))}, {})
    scores.add("train", [4, 2], rng.normal(size=(2, 2)))
    scores.write(path)
    whole = path.read_bytes()
    values = whole.index(scores.by_pair["train"].tobytes())
    places = [*range(values + 2), *range(values + scores.by_pair["train"].nbytes, len(whole))]
    flipped = (whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :] for at in places)
    shorter = whole.replace(b"(300, 2)", b"(100, 2)")
    for content in [whole, shorter, *flipped, *(whole[:at] for at in places[::50])]:
        path.write_bytes(content)
        try:
            np.testing.assert_equal(vars(ReferenceScores.read(path)), vars(scores))
        except DamagedScores:
            assert content != whole


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "one bit": lambda content: content[:200] + bytes([content[200] ^ 1]) + content[201:],
    "missing": None,
}


@pytest.fixture(scope="module")
def undamaged(pairs, tiny_model, tmp_path_factory):
    """The overrides of a run that starts from trained weights, its folder at step 2, and its folder at the end."""
    folder = tmp_path_factory.mktemp("undamaged")
    job = [*pairs, f"model.path={tiny_model('llama')}", "optim.lr=1e-2"]
    train([*job, f"run.dir={folder / 'start'}", "train.max_steps=1"])
    job.append(f"train.init_from={folder / 'start'}")
    train([*job, f"run.dir={folder / 'whole'}"], before=faults.stop_after(2), code=STOPPED)
    shutil.copytree(folder / "whole", folder / "stopped")
    assert "Scoring" not in train([*job, f"run.dir={folder / 'whole'}"])
    return job, folder


def damaged(undamaged, run, kind):
    job, folder = undamaged
    (file,) = shutil.copytree(folder / "stopped", run).glob("reference-*.npz")
    file.write_bytes(DAMAGE[kind](file.read_bytes())) if DAMAGE[kind] else file.unlink()
    return [*job, f"run.dir={run}"]


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_scored_again_under_the_starting_weights(undamaged, tmp_path, kind):
    job = damaged(undamaged, tmp_path / "run", kind)
    if kind == "missing":  # a file that is sound but incomplete needs those weights too
        train(
            job,
            before=faults.at("trainer.training.reference:answer_logprobs", faults.send(signal.SIGTERM), 2),
            code=STOPPED,
        )
    train(job)
    kit.assert_identical(tmp_path / "run", undamaged[1] / "whole")


def test_it_is_refused_if_those_weights_are_gone(undamaged, tmp_path):
    job, start = damaged(undamaged, tmp_path / "run", "cut"), undamaged[1] / "start"
    shutil.rmtree(tmp_path / "run/reference-model")
    moved = start.rename(tmp_path / "moved")
    try:
        output = train(job, code=1)
    finally:
        moved.rename(start)
    assert "is missing, damaged or incomplete" in output
    assert f"train.init_from={start}" in output
    assert "Traceback" not in output
