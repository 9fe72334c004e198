"""An export gives the live model's log-probabilities back, in the base checkpoint's own layout."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests import plain, published
from tests.export import kit
from trainer.export import model as export_model
from trainer.export.write import export
from trainer.model.families.qwen3_5 import KEPT_IN_FP32

FULL, ALL, ROWS = "adapter=none", "adapter.embeddings=all", "adapter.token_ids=[200,0,1]"
WRAPPED = ["published_qwen", "published_qwen_tied", "published_gemma"]
MODELS = [*WRAPPED, "llama", "llama_tied", "qwen3_5", "gpt2", "mixtral"]
EMBEDDINGS = [(name, option) for name in [*WRAPPED, "llama", "llama_tied"] for option in (ALL, ROWS)] + [("gpt2", ALL)]
LORAS = [(name,) for name in MODELS] + EMBEDDINGS + [("published_gemma", "adapter.targets=[layers.1.self_attn.q_proj]")]


def classes(name):
    return [AutoModelForCausalLM] + [AutoModelForImageTextToText] * name.startswith("published")


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def layout(tensors):
    return {key: (x.shape, x.dtype) for key, x in tensors.items()}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that every matrix takes several, and the last one is short."""
    monkeypatch.setattr(export_model, "PIECE", 700)
    monkeypatch.setattr(export_model, "STORED_PIECE", 1500)
    monkeypatch.setattr(export_model, "COPY_BYTES", 1000)


@pytest.mark.parametrize("name", WRAPPED)
def test_a_published_checkpoint_loads_as_it_does_in_transformers(base, name):
    learner = plain.learner(base(name), FULL)
    expected = kit.logprobs(kit.load(base(name), AutoModelForImageTextToText))
    torch.testing.assert_close(learner.forward(kit.DATA).flat, expected, atol=1e-4, rtol=0)
    # Vision and mtp.* weights take no memory.
    text = [x for key, x in published.tensors(base(name)).items() if "language_model" in key or "lm_head" in key]
    assert sum(p.numel() for p in learner.engine.scorer.parameters()) == sum(x.numel() for x in text)


@pytest.mark.parametrize("name", ["published_qwen", "published_gemma"])
def test_rotary_buffers_survive_the_meta_device(base, name):
    ours = dict(plain.learner(base(name)).engine.scorer.lm.model.named_buffers())
    stock = kit.load(base(name), AutoModelForImageTextToText).model.language_model
    theirs = dict(stock.named_buffers()) | {k: p for k, p in stock.named_parameters() if k.endswith(KEPT_IN_FP32)}
    assert any("inv_freq" in key for key in theirs)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("case", LORAS, ids=" ".join)
def test_peft_loads_an_adapter(trained, case, tmp_path):
    run = trained(*case)
    export(run.checkpoint, tmp_path)
    assert (kit.logprobs(kit.load(run.base)) - run.live).abs().max() > 1e-2
    for auto in classes(case[0]):
        text_only = case[0].startswith("published_qwen") and auto is AutoModelForCausalLM
        kit.assert_live(kit.load_adapter(tmp_path / "text_only" if text_only else tmp_path, auto), run)
    assert (tmp_path / "text_only").exists() == case[0].startswith("published_qwen")


def test_the_wrong_class_is_an_error_and_never_the_untuned_base(trained, tmp_path):
    export(trained("published_qwen").checkpoint, tmp_path)
    kit.assert_live(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "text_only"), trained("published_qwen"))
    for folder, auto in [(tmp_path, AutoModelForCausalLM), (tmp_path / "text_only", AutoModelForImageTextToText)]:
        with pytest.raises(ValueError, match="not found in the base model"):
            kit.load_adapter(folder, auto)


def test_a_text_model_that_was_saved_from_a_multimodal_one(base, tmp_path):
    """Its config is the decoder's, but Transformers writes the wrapper's keys."""
    kit.load(base("published_qwen")).save_pretrained(tmp_path / "base")
    assert "model.language_model.norm.weight" in published.tensors(tmp_path / "base")
    run = kit.train(tmp_path / "base", tmp_path / "checkpoint", serving=None)
    export(run.checkpoint, tmp_path / "adapter")
    kit.assert_live(kit.load_adapter(tmp_path / "adapter"), run)


@pytest.mark.parametrize("name", ["published_qwen", "published_gemma", "qwen3_5"])
def test_an_adapters_keys_are_the_published_ones_of_every_projection(trained, name, tmp_path):
    """vLLM accepts any other layout, and then serves the base model."""
    export(trained(name).checkpoint, tmp_path)
    adapter, stored = published.tensors(tmp_path), published.tensors(trained(name).base)
    decoder = [key for key in stored if ".layers." in key and not key.startswith(("mtp.", "vision_tower."))]
    projections = {key.removesuffix(".weight"): stored[key].shape for key in decoder if stored[key].ndim == 2}
    expected = {f"base_model.model.{key}.lora_A.weight": (3, shape[1]) for key, shape in projections.items()}
    expected |= {f"base_model.model.{key}.lora_B.weight": (shape[0], 3) for key, shape in projections.items()}
    assert {key: x.shape for key, x in adapter.items()} == expected
    if "qwen" in name:
        linear_attention = {key.split(".")[-3] for key in adapter if ".linear_attn." in key}
        assert linear_attention == {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}


@pytest.mark.parametrize("case", LORAS + [(name, FULL) for name in MODELS], ids=" ".join)
def test_a_whole_model_has_the_bases_layout_and_the_live_logprobs(trained, case, tmp_path):
    run = trained(*case)
    export(run.checkpoint, tmp_path, merge=FULL not in case)
    assert layout(published.tensors(tmp_path)) == layout(published.tensors(run.base))
    assert (tmp_path / "config.json").read_bytes() == (run.base / "config.json").read_bytes()
    for auto in classes(case[0]):
        model = kit.load(tmp_path, auto)
        kit.assert_live(model, run)
        assert is_tied(model) == (case[0] in ("published_qwen_tied", "published_gemma", "llama_tied", "gpt2"))


@pytest.mark.parametrize("option", [ALL, ROWS])
def test_tied_embeddings_stay_tied_under_peft(trained, option, tmp_path):
    export(trained("llama_tied", option).checkpoint, tmp_path)
    merged = kit.load_adapter(tmp_path).merge_and_unload()
    assert is_tied(merged)
    kit.assert_live(merged, trained("llama_tied", option))


@pytest.mark.parametrize(
    "case", [("published_qwen_bf16",), ("published_qwen_bf16", FULL), ("llama_fp16",)], ids=" ".join
)
def test_each_value_is_a_neighbour_of_the_fp32_one_and_the_rest_is_untouched(trained, case, tmp_path):
    run = trained(*case)
    export(run.checkpoint, tmp_path, merge=True)
    before, after = published.tensors(run.base), published.tensors(tmp_path)
    assert layout(after) == layout(before)
    changed = 0
    for key, old in before.items():
        name = key.replace("language_model.", "")
        if (a := name.replace(".weight", ".lora_A")) != name and a in run.weights:
            delta = 5 / 3 * run.weights[a.replace("lora_A", "lora_B")].double() @ run.weights[a].double()
            exact = old.double() + delta
        else:
            exact = run.weights.get(name, old).double()
        below, above = (torch.nextafter(after[key], torch.full_like(old, end)) for end in (-torch.inf, torch.inf))
        assert ((below < exact + 1e-7) & (exact - 1e-7 < above)).all()
        kept = exact == old.double()
        assert torch.equal(after[key][kept], old[kept])
        changed += not torch.equal(after[key], old)
    assert 10 < changed < len(before)


def test_qlora_merges_into_the_original_weights(trained, tmp_path):
    run = trained("llama", "adapter=qlora")
    export(run.checkpoint, tmp_path / "adapter")
    export(run.checkpoint, tmp_path / "merged", merge=True)
    expected = kit.logprobs(kit.load_adapter(tmp_path / "adapter"))
    torch.testing.assert_close(kit.logprobs(kit.load(tmp_path / "merged")), expected, atol=1e-4, rtol=0)
    assert "added to the original 16-bit weights" in (tmp_path / "merged/README.md").read_text()


@pytest.mark.parametrize("head", ["copied", "alone", "different"])
def test_a_tied_base_that_stores_its_head(base, head, tmp_path):
    folder = shutil.copytree(base("llama_tied"), tmp_path / "base", ignore=shutil.ignore_patterns("model*"))
    tensors = published.tensors(base("llama_tied"))
    embeddings = tensors.pop("model.embed_tokens.weight") if head == "alone" else tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = embeddings.flip(0) if head == "different" else embeddings.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    run = kit.train(folder, tmp_path / "checkpoint", ALL)
    export(run.checkpoint, tmp_path / "merged", merge=True)
    export(run.checkpoint, tmp_path / "adapter")
    assert layout(published.tensors(tmp_path / "merged")) == layout(tensors)
    assert not (tmp_path / "merged" / published.INDEX).exists()
    kit.assert_live(kit.load(tmp_path / "merged"), run)
    assert is_tied(kit.load(tmp_path / "merged")) == (head != "different")
    kit.assert_live(kit.load_adapter(tmp_path / "adapter", allowed="Model has `tie_word_embeddings"), run)


def test_a_merge_reads_the_base_a_piece_at_a_time(trained, tmp_path, monkeypatch):
    checkpoint, sizes, read = trained("llama", ROWS).checkpoint, [], export_model.TensorFiles.read
    monkeypatch.setattr(export_model.TensorFiles, "read", lambda *a: sizes.append(a[3] - a[2]) or read(*a))
    monkeypatch.delattr(export_model.TensorFiles, "tensor")
    export(checkpoint, tmp_path, merge=True)
    assert 700 <= max(sizes) < 700 + 48
