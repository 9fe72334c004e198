"""`trainer probe` checks that a new adapter changes nothing, a step changes something, an export keeps it."""

import gc
import hashlib
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.api import Datum, Learner
from trainer.config import Config
from trainer.data.chat import BadRow, parse_chat
from trainer.data.lookup import render_options
from trainer.data.render import Renderer, RenderOptions, merge_turns
from trainer.data.tokenizer import load_tokenizer, model_facts
from trainer.distributed.job import Job, World
from trainer.errors import UserError
from trainer.planner import Workload
from trainer.resources.hub import model_folder
from trainer.training.assembly import default_precision, settle_precision
from trainer.training.task import datum_of

RANKS = (1, 32)
RATE = 1e-3
QUESTION = "A wall has 7 wires, and 6 pear branches are tied to each. 9 branches are cut. How many are left?"
ANSWERS = ("The wall holds 7 x 6 = 42 branches. After 9 are cut, 42 - 9 = 33 are left.", "There are 33 left.")


def run(config: Config, job: Job, overrides: list[str]) -> None:
    model_folder(config)  # before the ranks connect, so that a long download times nothing out
    settle_precision(config, job.share("precision", default_precision()))
    findings = probe(config, job.connect())
    if job.rank == 0:
        print(json.dumps(findings, indent=2), flush=True)
    if findings["failures"]:
        job.fail(UserError(f"The probe failed: {'; '.join(findings['failures'])}."))


def probe(config: Config, world: World) -> dict[str, Any]:
    """The findings. `failures` lists what went wrong."""
    began, data = time.perf_counter(), _fixed_batch(config)
    # In the cache, which all ranks can reach.
    config.cache_dir.mkdir(parents=True, exist_ok=True)
    scratch = Path(
        world.gather(None if world.rank else tempfile.mkdtemp(prefix="probe-", dir=config.cache_dir))[0] or ""
    )
    try:
        results = {f"rank{rank}": _arm(config, world, rank, data, scratch / f"rank{rank}") for rank in RANKS}
    finally:
        if world.rank == 0:
            shutil.rmtree(scratch)
    arms = {name: arm for name, (arm, _) in results.items()}
    first, second = (initial for _, initial in results.values())
    match = _sha256(first) == _sha256(second)
    failures = [] if match else ["the two ranks give different log-probabilities before a step"]
    for name, arm in arms.items():
        if not 0 < arm["post_step_max_abs_logprob_change"] < float("inf"):
            failures.append(f"{name}: a step did not move the log-probabilities to new finite values")
        if arm["adapter_error"]:
            failures.append(f"{name}: {arm['adapter_error']}")
    return {
        "model": config.model_path,
        "renderer": config.data.renderer,
        "arms": arms,
        "fixed_batch_sha256": _sha256(torch.from_numpy(np.concatenate([datum.tokens for datum in data]))),
        "initial_outputs_match": match,
        "initial_logprob_max_abs_diff": float((first - second).abs().max()),
        "failures": failures,
        "seconds": time.perf_counter() - began,
    }


def _arm(config: Config, world: World, rank: int, data: list[Datum], out: Path) -> tuple[dict[str, Any], Tensor]:
    learner = _learner(config, world, rank, data, None)
    created, initial = learner.get_info(), learner.forward(data).flat
    trained, stepped = learner.forward_backward(data).metrics, learner.optim_step(RATE)
    moved = learner.forward(data).flat
    arm = {
        "get_info_at_creation": created,
        "initial_output_sha256": _sha256(initial),
        "n_logprobs": len(initial),
        "fwd_bwd_metrics": trained,
        "optim_step_metrics": stepped,
        "get_info_after_step": learner.get_info(),
        "post_step_output_sha256": _sha256(moved),
        "post_step_max_abs_logprob_change": float((moved - initial).abs().max()),
    }
    try:
        learner.export(out)
        del learner
        difference = float((_learner(config, world, rank, data, out).forward(data).flat - moved).abs().max())
    except UserError as error:
        return arm | {"adapter_error": str(error)}, initial
    problem = None if difference == 0 else f"the exported adapter reloads to values that differ by {difference:.3g}"
    return arm | {"adapter_error": problem, "reloaded_max_abs_logprob_diff": difference}, initial


def _learner(config: Config, world: World, rank: int, data: list[Datum], adapter: Path | None) -> Learner:
    gc.collect()  # engines hold their model in reference cycles, and two models may not fit
    config = config.model_copy(deep=True)
    config.adapter.name = "qlora" if config.adapter.name == "qlora" else "lora"
    config.adapter.rank, config.train.init_from = rank, str(adapter) if adapter else None
    return Learner(
        config,
        world,
        Workload(max(np.size(datum.tokens) for datum in data), run_tokens=0, rows_per_token=len(data), trains=False),
    )


def _fixed_batch(config: Config) -> list[Datum]:
    """Two answers to one question, so that the shared prefix is exercised too."""
    folder = model_folder(config)
    options: dict[str, Any] = render_options(config) | {"thinking": "auto", "date": "2026-01-01"}
    facts = model_facts(folder, config.model.overrides)
    renderer = Renderer(load_tokenizer(folder), RenderOptions(**options), facts.eos_ids)
    chats = [[{"role": "user", "content": QUESTION}, {"role": "assistant", "content": answer}] for answer in ANSWERS]
    data: list[Datum] = []
    for turns in renderer.render([parse_chat(chat) for chat in chats]):
        if isinstance(turns, BadRow):
            raise UserError(f"The model's template cannot render a plain question and answer: {turns}")
        data += map(datum_of, merge_turns(turns))
    return data


def _sha256(values: Tensor) -> str:
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()
