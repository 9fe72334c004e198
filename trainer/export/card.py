"""The model card of an export: what was trained, and how to serve and load it."""

import json
import re
import shlex
from pathlib import Path
from typing import Any, Literal

import yaml

from trainer.checkpoint.store import Checkpoint
from trainer.data import Serving
from trainer.data.render.jinja import Template, mask_defaults, masked_arguments
from trainer.data.render.options import RenderOptions
from trainer.data.render.probes import Prober
from trainer.data.tokenizer import load_tokenizer
from trainer.export.files import BASE_CONFIG
from trainer.export.keys import TEXT_ONLY, naming_of
from trainer.model.weights import BaseWeights
from trainer.resources.model_config import overridden_json
from trainer.utils.credentials import redact
from trainer.utils.terminal import printable

Kind = Literal["adapter", "merged", "full"]
TITLES = {"adapter": "A LoRA adapter for", "merged": "A LoRA adapter merged into", "full": "A full fine-tune of"}
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank accepts
TWO_LAYOUTS = (
    f"`{TEXT_ONLY}/` holds the same adapter under the names that `AutoModelForCausalLM` uses for this base. "
    f"Give `AutoModelForImageTextToText` and vLLM this folder itself: with `{TEXT_ONLY}/`, vLLM serves the bare base."
)


def model_card(checkpoint: Checkpoint, kind: Kind, weights: BaseWeights) -> str:
    """The text of README.md. Its commands run in the export's own folder, wherever that is moved."""
    repo = checkpoint.base.repo
    base = repo or str(weights.folder)
    header = {"library_name": "peft" if kind == "adapter" else "transformers", "pipeline_tag": "text-generation"}
    header |= {"base_model": repo} if repo else {}  # the hub refuses a card that names a folder here
    thinking = _thinking_arguments(checkpoint.serving, weights.folder)
    two_layouts = kind == "adapter" and len(naming_of(weights).layouts) > 1
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_name(checkpoint)}",
        f"{TITLES[kind]} {_code(base)}, trained with Espalier.",
        *_quantization_note(checkpoint, kind),
        "## Serving with vLLM",
        *_serving(checkpoint, kind, base, thinking, weights.folder),
        "## Loading in Python",
        _block("python", _python(checkpoint, kind, base, thinking, TEXT_ONLY if two_layouts else ".")),
        *[TWO_LAYOUTS] * two_layouts,
        "## Training",
        _settings(checkpoint),
    ]
    return "\n\n".join(parts) + "\n"


def _name(checkpoint: Checkpoint) -> str:
    """The run's name, without the characters that vLLM's options, a shell or Markdown would read."""
    return re.sub(r"[^\w.-]+", "-", checkpoint.config.run_name).strip("-.") or "tuned"


def _thinking_arguments(serving: Serving | None, base_folder: Path) -> dict[str, Any]:
    """The template argument that selects the mode which was trained."""
    if serving is None or serving.thinking is None:
        return {}
    tokenizer = load_tokenizer(base_folder)
    template = Template(tokenizer, RenderOptions(chat_template=serving.template))
    stops = tokenizer.convert_ids_to_tokens(serving.stop_token_ids)
    switch = Prober(template, {}, tokenizer.get_added_vocab(), stops).switch
    return {switch.name: switch.on if serving.thinking else switch.off} if switch else {}


def _quantization_note(checkpoint: Checkpoint, kind: Kind) -> list[str]:
    if checkpoint.config.adapter.name != "qlora":
        return []
    return [
        "The base was held in 4 bits (NF4) during training only. The adapter "
        f"{'was added to' if kind == 'merged' else 'applies here to'} the original 16-bit weights, "
        "so outputs differ a little from those of training."
    ]


def _needs_merging(checkpoint: Checkpoint) -> str | None:
    """Why vLLM cannot load the adapter as it is."""
    if any(".lora_" not in name for name in checkpoint.shapes):
        return "it also changes the embeddings"
    if checkpoint.config.adapter.rank > VLLM_RANKS[-1]:
        return f"its rank is above {VLLM_RANKS[-1]}"
    return None


def _serving(checkpoint: Checkpoint, kind: Kind, base: str, thinking: dict[str, Any], base_folder: Path) -> list[str]:
    name, serving = _name(checkpoint), checkpoint.serving
    options = [["--default-chat-template-kwargs", json.dumps(thinking)]] if thinking else []
    if kind != "adapter":
        parts = ["In this folder:", _serve(".", [["--served-model-name", name], *options])]
    elif reason := _needs_merging(checkpoint):
        parts = [
            f"vLLM cannot load this adapter, because {reason}. It needs the merged export:",
            _block("sh", shlex.join(["trainer", "export", str(checkpoint.path.absolute()), "merged", "--merge"])),
            _serve("merged", [["--served-model-name", name], *options]),
        ]
    else:
        parts = [
            "In this folder:",
            _serve(base, _adapter_options(checkpoint) + _config_options(checkpoint, base_folder) + options),
            f'Ask for `"model": "{name}"`. The same server also answers as the untuned base, under its own name.',
        ]
    if serving and thinking:
        parts.append(f"Most turns were trained with thinking {'on' if serving.thinking else 'off'}.")
    if serving and (names := masked_arguments(mask_defaults(serving.template))):
        parts.append(f"Send {_code(', '.join(names))} in `chat_template_kwargs`: credentials are not exported.")
    if serving and serving.stop_strings:
        parts.append(f'Send `"stop": {json.dumps(serving.stop_strings)}` with each request: replies end there.')
    return parts


def _adapter_options(checkpoint: Checkpoint) -> list[list[str]]:
    """vLLM takes the template and the stop tokens from the base unless it is told otherwise."""
    rank = next(allowed for allowed in VLLM_RANKS if allowed >= checkpoint.config.adapter.rank)
    return [
        *([["--revision", checkpoint.base.commit]] if checkpoint.base.commit else []),
        ["--enable-lora", "--lora-modules", f"{_name(checkpoint)}=.", "--max-lora-rank", str(rank)],
        *([["--chat-template", "./chat_template.jinja"]] if checkpoint.serving else []),
        ["--generation-config", "."],
    ]


def _config_options(checkpoint: Checkpoint, base_folder: Path) -> list[list[str]]:
    """An adapter carries no config, so vLLM must be told how the base's was changed."""
    if not (overrides := checkpoint.config.model.overrides):
        return []
    old, new = (overridden_json(base_folder, each) for each in ({}, overrides))
    return [["--hf-overrides", json.dumps({key: value for key, value in new.items() if old.get(key) != value})]]


def _serve(model: str, options: list[list[str]]) -> str:
    return _block("sh", " \\\n  ".join(map(shlex.join, [["vllm", "serve", model], *options])))


def _python(checkpoint: Checkpoint, kind: Kind, base: str, thinking: dict[str, Any], adapter: str) -> str:
    load = ["", 'model = AutoModelForCausalLM.from_pretrained(".")']
    if kind == "adapter":
        revision = f", revision={checkpoint.base.commit!r}" if checkpoint.base.commit else ""
        changed = bool(checkpoint.config.model.overrides)
        load = [
            *["from transformers import AutoConfig"] * changed,
            "from peft import PeftModel",
            "",
            *[f'config = AutoConfig.from_pretrained("{BASE_CONFIG}")'] * changed,
            f"model = AutoModelForCausalLM.from_pretrained({base!r}{revision}{', config=config' * changed})",
            f'model = PeftModel.from_pretrained(model, "{adapter}")',
        ]
    arguments = "".join(f", {name}={value!r}" for name, value in thinking.items())
    lines = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig",
        *load,
        'tokenizer = AutoTokenizer.from_pretrained(".")',
        'generation = GenerationConfig.from_pretrained(".", max_new_tokens=256)',
        'messages = [{"role": "user", "content": "Hello!"}]',
        f'prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"{arguments})',
        "tokens = model.generate(**prompt, generation_config=generation, tokenizer=tokenizer)",
        'print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]))',
    ]
    return "\n".join(lines)


def _settings(checkpoint: Checkpoint) -> str:
    config, adapter = checkpoint.config, checkpoint.config.adapter
    rows = {
        "Data": ", ".join(redact(source.label) for source in config.data.train_sources),
        "Objective": config.objective.name,
        "Steps": f"{checkpoint.step}, of {config.train.batch_size} records each",
        "Optimizer": f"{config.optim.name}, peak rate {config.optim.lr:g}, {config.optim.schedule} schedule",
        "Precision": config.precision,
        "LoRA": f"rank {adapter.rank}, alpha {adapter.alpha:g}" if adapter.name != "none" else "",
    }
    lines = [f"| {name} | {_code(value)} |" for name, value in rows.items() if value]
    return "\n".join(["| Setting | Value |", "|---|---|", *lines])


def _code(text: str) -> str:
    """Text that stays text, on one line and in one table cell."""
    return "`" + printable(text).replace("`", "'").replace("|", "\\|") + "`"


def _block(language: str, code: str) -> str:
    fence = max(["``", *re.findall("`+", code)], key=len) + "`"
    return f"{fence}{language}\n{code}\n{fence}"
