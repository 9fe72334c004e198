"""The small files that go with exported weights: config, tokenizer, chat template and generation config."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GenerationConfig

from trainer.data import Serving
from trainer.data.render.jinja import mask_defaults
from trainer.data.tokenizer import load_tokenizer, model_facts
from trainer.resources.hub import INDEX, SMALL_FILES, TERMS, WEIGHTS_KEY
from trainer.resources.model_config import Values, overridden_json, read_model_config, rejected_as

GENERATION, TEMPLATE = "generation_config.json", "chat_template.jinja"
BASE_CONFIG = "base_config.json"  # beside an adapter: the config that its base must be loaded with
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")  # which both configs hold


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_small_files(
    base: Path,
    folder: Path,
    serving: Serving | None,
    add_tokens: list[str],
    adapter: bool,
    overrides: Values | None = None,
) -> None:
    # Beside an adapter, a config.json would pass it off as a whole model.
    left_out = [INDEX, "config.json"] if adapter else [INDEX]
    if serving:
        left_out += ["chat_template.*", "additional_chat_templates/*"]
    for source in {path for pattern in SMALL_FILES + TERMS for path in base.glob(pattern) if path.is_file()}:
        name = source.relative_to(base)
        if not any(name.match(pattern) for pattern in left_out):
            for subfolder in name.parents[:-1]:
                (folder / subfolder).mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)
    # The exported weights have the usual file names, whatever the base's had.
    if overrides or (not adapter and WEIGHTS_KEY in json.loads((base / "config.json").read_bytes())):
        values = overridden_json(base, overrides or {})
        if not adapter:
            values.pop(WEIGHTS_KEY, None)
        write_json(folder / (BASE_CONFIG if adapter else "config.json"), values)
    if add_tokens:
        load_tokenizer(base, add_tokens).save_pretrained(folder)
    if serving:
        _write_template(folder, mask_defaults(serving.template))  # format 1 stored it unmasked
    _write_generation_config(base, folder, serving, overrides or {})


def read_serving(folder: Path) -> Serving | None:
    """What an adapter's folder says about prompting and stopping, if it has a template."""
    if not (folder / TEMPLATE).exists():
        return None
    with rejected_as(f"Cannot read {TEMPLATE} and {GENERATION} in {folder}"):
        config = json.loads((folder / GENERATION).read_bytes()) if (folder / GENERATION).exists() else {}
        ids, strings = (np.ravel(config.get(key) or []).tolist() for key in ("eos_token_id", "stop_strings"))
        return Serving((folder / TEMPLATE).read_bytes().decode("utf-8-sig"), ids, strings, thinking=None)


def _write_template(folder: Path, template: str) -> None:
    """Older tokenizers and processors hold a template in their config, and some readers look only there."""
    (folder / TEMPLATE).write_bytes(template.encode())
    for path in folder.glob("*_config.json"):
        if "chat_template" in (config := json.loads(path.read_bytes())):
            write_json(path, config | {"chat_template": template})


def _write_generation_config(base: Path, folder: Path, serving: Serving | None, overrides: Values) -> None:
    """The base's own, which also stops where trained turns end."""
    if (base / GENERATION).exists():
        config = json.loads((base / GENERATION).read_bytes())
    else:
        config = GenerationConfig.from_model_config(read_model_config(base)).to_diff_dict()
    config |= {key: value for key, value in overrides.items() if key in TOKEN_KEYS}
    config.pop("_from_model_config", None)  # with it, a loader may go back to the model's config
    if serving:
        if ids := list(dict.fromkeys(serving.stop_token_ids + model_facts(base, overrides).eos_ids)):
            config["eos_token_id"] = ids
        if serving.stop_strings:
            config["stop_strings"] = serving.stop_strings
    write_json(folder / GENERATION, config)
