import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from tests.data.helpers import chat
from trainer.cli import inspect
from trainer.data.inspection import distinct_tokens
from trainer.data.sample import Sample


@pytest.fixture
def show(model, tmp_path, capsys):
    def show(*arguments):
        inspect.main([f"model.path={model}", f"cache.dir={tmp_path / 'cache'}", *arguments])
        return capsys.readouterr().out

    with mock.patch.dict(os.environ):
        yield show


def test_inspect_shows_targets_losses_sharing_and_leaks(show, write):
    rows = [
        chat("Q", "<think>R</think>A"),
        chat("Q", "<think>R</think>B"),
        chat("Q" * 200, "A"),
        *[{"x": 1}] * 12,
    ]
    train, held = write(rows), write([chat("P", "A"), chat("Q", "C")], "eval.jsonl")
    job = [f"data.path={train}", f"data.eval_path={held}", "data.max_length=100", "data.skip_bad_rows=true"]
    job.append("data.max_dropped_fraction=1")
    report = json.loads(show("--json", *job))
    context, target = report["examples"][0]["samples"][0]
    assert (context["trained"], target["trained"]) == (False, True)
    assert context["text"].endswith("assistant\n<think>\n")
    assert target["text"] == "R\n</think>\n\nA<|im_end|>"
    length = context["tokens"] + target["tokens"]
    assert (report["records"], report["tokens"], report["targets"]) == (2, 2 * length, 2 * target["tokens"])
    assert report["sharing"] == {"steps": 1, "tokens": 2 * length, "distinct_tokens": length + 2}
    assert [each["samples"] for each in report["histogram"] if each["from"] <= length <= each["to"]] == [2]
    assert report["leaks"] == [{"eval": f"{held}:2", "train": f"{train}:1"}]
    text = show(*job)
    assert f"⟦{target['text']}⟧" in text
    for fact in (
        "2 with thinking on",
        "Dropped 1 samples",
        f"{train}:15: no known",
        f"{held}:2",
        "saves up to",
    ):
        assert fact in text


def test_users_text_cannot_act_on_the_terminal(show, write):
    os.environ.update(FORCE_COLOR="1", TERM="xterm", NO_COLOR="")
    text = show(f"data.path={write([chat('[red]Q[/red]', 'A' + chr(27) + '[2J')])}")
    assert "[red]Q[/red]" in text
    assert "\x1b[1;32m⟦A\\x1b[2J" in text


def test_distinct_tokens_are_the_distinct_prefixes():
    rng = np.random.default_rng(0)
    paths = [rng.choice([1, 256, 257], rng.integers(1, 7)).astype(np.int32) for _ in range(200)]
    prefixes = {tuple(path[:end]) for path in paths for end in range(1, len(path) + 1)}
    assert distinct_tokens([Sample(path, path > 0) for path in paths]) == len(prefixes)


def test_a_warm_start_imports_no_heavy_library(load, write, model, tmp_path):
    load(path := write([chat("Q", "A")]))
    code = "import sys; from trainer import config, data; data.load_corpus(config.load_config(sys.argv[1:])); "
    code += "print({'torch', 'transformers', 'datasets'} & set(sys.modules))"
    job = [f"model.path={model}", f"data.path={path}", f"cache.dir={tmp_path / 'cache'}"]
    assert subprocess.check_output([sys.executable, "-c", code, *job], text=True) == "set()\n"
