"""train.init_from"""

import json
import re
import shlex

import peft
import pytest
import torch

from tests import plain, published
from tests.launching import train
from tests.resume import kit
from trainer.checkpoint.base_model import BaseModel
from trainer.config import load_config
from trainer.errors import UserError
from trainer.learner.learner import Learner
from trainer.model.build import open_model
from trainer.training.inheritance import read_heritage, with_heritage
from trainer.training.start import Start

OTHER = ["adapter.rank=7", "adapter.targets=[k_proj]"]


def start(model, source, *overrides):
    config = load_config([f"model.path={model}", f"train.init_from={source}", "precision=fp32", *overrides])
    config = with_heritage(config, read_heritage(config))
    opened = open_model(config, model)
    return Start(config, BaseModel.of(config), *opened, config.train.init_from), config, opened


def started(model, source, *overrides):
    weights, config, opened = start(model, source, *overrides)
    learner = Learner(config, model=opened)
    weights.load(learner.engine)
    return learner


def suggested(model, source):
    """For a run that asks for another adapter."""
    with pytest.raises(UserError, match="To continue it, add") as refused:
        start(model, source, *OTHER)
    return shlex.split(re.search("add: (.*)", str(refused.value))[1])


def save_peft(model, folder, **options):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj", "down_proj"]} | options))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_same_model(learner, expected):
    data = plain.forest()
    for ours, theirs, datum in zip(learner.forward(data).logprobs, plain.logprobs(expected, data), data, strict=True):
        torch.testing.assert_close(ours, theirs * torch.as_tensor(datum.weights), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"r": 4, "lora_alpha": 7}),
        ("llama", {"r": 5, "use_rslora": True, "target_modules": "all-linear"}),
        ("llama", {"layers_to_transform": [1]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"trainable_token_indices": [257, 3]}),
        ("llama_tied", {"trainable_token_indices": [257, 3]}),
    ],
)
def test_a_peft_adapter_is_continued_exactly_as_it_is_and_with_the_suggested_overrides(
    tiny_model, tmp_path, name, options
):
    model = tiny_model(name)
    expected = save_peft(plain.load(model), tmp_path, **options)
    assert_same_model(started(model, tmp_path), expected)
    assert_same_model(started(model, tmp_path, *OTHER, *suggested(model, tmp_path)), expected)


@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_either_layout_of_a_multimodal_models_adapter(tmp_path, loader):
    model, adapter = published.save_qwen3_5(tmp_path / "model"), tmp_path / "adapter"
    loaded = getattr(plain.transformers, loader).from_pretrained(model, dtype=torch.float32)
    expected = save_peft(loaded, adapter)
    assert_same_model(started(model, adapter), expected)


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ("llama", {"init_lora_weights": "pissa"}, "pissa"),
        ("llama", {"modules_to_save": ["norm"]}, "norm.weight"),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ("llama_tied", {"modules_to_save": ["lm_head"]}, "unties"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_cannot_be_continued(tiny_model, tmp_path, name, options, named):
    save_peft(plain.load(tiny_model(name)), tmp_path, **options)
    with pytest.raises(UserError, match=f"cannot be used, because .*{named}.* Merge it"):
        start(tiny_model(name), tmp_path)


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"r": 0}', json.dumps({"peft_type": "IA3"}), '{"r": 1, "lora_alpha": 1, "trainable_token_indices": 5}'],
)
def test_an_unusable_adapter_config(tiny_model, tmp_path, text):
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(UserError, match=r"adapter_config\.json|IA3"):
        start(tiny_model("llama"), tmp_path)


def test_other_sources_are_refused_with_the_way_forward(tiny_model, unbroken, tmp_path):
    model, full = tiny_model("llama"), unbroken("adapter=none")
    assert suggested(model, unbroken())[:2] == ["adapter.rank=3", "adapter.alpha=5"]
    for base, source, advice in [
        (model, full, "Use adapter=none, or run `trainer export"),
        (model, full / "final", "Give it as model.path"),
        (model, tmp_path / "absent", "is not a folder"),
        (tiny_model("qwen3"), unbroken(), "another base model"),
    ]:
        with pytest.raises(UserError, match=re.escape(advice)):
            start(base, source, "adapter=lora")


@pytest.mark.parametrize(("adapter", "part"), [("lora", "."), ("lora", "final"), ("none", "checkpoint-10")])
def test_a_new_run_starts_where_the_earlier_one_ended(job, run, unbroken, adapter, part):
    earlier = unbroken("adapter=none") if adapter == "none" else unbroken()
    job = [*job, f"adapter={adapter}", f"train.init_from={earlier / part}", "train.max_steps=1", "parallel=fsdp"]
    train(job, 2)
    first, step, _ = kit.history(run)
    assert first == {"step": 0, "eval_loss": pytest.approx(kit.history(earlier)[-1]["eval_loss"], rel=1e-6)}
    assert (step["step"], step["learning_rate"]) == (1, 0)
