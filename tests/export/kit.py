"""Briefly trained checkpoints, and the log-probabilities that their exports must give back."""

import contextlib
import io
import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers

import trainer.cli.eval
from tests import plain, tiny
from tests.data.helpers import chat, jsonl
from trainer.checkpoint.state import save_state
from trainer.checkpoint.store import Checkpoint
from trainer.cli.ranks import _spelled_out
from trainer.config import load_config
from trainer.data import Serving
from trainer.distributed.job import Job

DATA = plain.forest()[1:2]
SERVING = Serving(tiny.template("qwen3_5_think"), [257], [], True)


@dataclass
class Trained:
    base: Path
    checkpoint: Checkpoint
    weights: dict
    live: torch.Tensor


def train(base, path, *overrides, serving=SERVING):
    """One step, which moves every trainable weight."""
    learner = plain.learner(base, "run.name=tuned", *overrides)
    learner.forward_backward(plain.forest())
    learner.optim_step(0.005)
    save_state(learner, path, serving)
    return Trained(base, Checkpoint(path), plain.weights(learner), learner.forward(DATA).flat)


@torch.no_grad()
def logprobs(model):
    return plain.logprobs(model.eval(), DATA)[0][DATA[0].weights != 0]


def assert_live(model, trained):
    torch.testing.assert_close(logprobs(model), trained.live, atol=1e-4, rtol=0)


def load(folder, auto=transformers.AutoModelForCausalLM):
    model, info = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"]
    return model


def load_adapter(folder, auto=transformers.AutoModelForCausalLM, allowed="^$"):
    """With plain PEFT, on the base that the adapter names. A warning that `allowed` does not match is an error."""
    model = load(read_json(folder / "adapter_config.json")["base_model_name_or_path"], auto)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", allowed)
        return peft.PeftModel.from_pretrained(model, folder)


def read_json(path):
    return json.loads(path.read_bytes())


def write_chats(path, count=5):
    path.write_text(jsonl(chat(f"What is {i} + {i}?", "So. " * i + f"It is {2 * i}.") for i in range(count)))
    return path


def run_command(command, cache, *arguments):
    """In this process, which keeps its process group, its environment and its logging."""
    words = list(map(str, arguments))
    words = list(map(_spelled_out, words, ["", *words], strict=False))
    command.run(load_config([f"cache.dir={cache}", "precision=fp32", *words]), Job(5), words)


def evaluate(capsys, cache, *arguments):
    capsys.readouterr()
    run_command(trainer.cli.eval, cache, *arguments)
    return json.loads(capsys.readouterr().out)


def card_blocks(folder, language):
    return re.findall(rf"^(`{{3,}}){language}\n(.*?)\n\1$", (folder / "README.md").read_text(), re.S | re.M)


def run_card(folder):
    """What the card's Python prints, run in the export's folder."""
    ((_, code),) = card_blocks(folder, "python")
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code.replace("max_new_tokens=256", "max_new_tokens=8"), {})
    return output.getvalue().removesuffix("\n")
