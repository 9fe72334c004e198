"""Reads the settings that belong to trained weights, from a checkpoint or from a PEFT adapter's folder."""

import shlex
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.records import EXPORT_RECORD, damaged_export, export_check, open_export
from trainer.checkpoint.store import Checkpoint, open_checkpoint
from trainer.config import Config
from trainer.data.render.jinja import mask_defaults
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import UserError
from trainer.export.files import BASE_CONFIG, read_serving
from trainer.export.keys import export_root
from trainer.export.peft_adapter import SETTINGS, TENSORS, PeftSettings
from trainer.model.projection import find_linears
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.model.weights import TensorFiles
from trainer.resources.hub import ADAPTER_FILES, is_hub_id, model_folder
from trainer.resources.model_config import joined_overrides
from trainer.training.start import PEFT_MERGE, merge_advice, short_targets, unusable_adapter
from trainer.utils.credentials import masked


def settings_in(folder: Path, config: Config, download: bool) -> dict[str, Any]:
    """The heritage of the weights in `folder`. It needs the base model's small files only."""
    if (folder / SETTINGS).exists():
        return _of_adapter(folder, config, download)
    if (folder / "config.json").exists():
        raise UserError(f"train.init_from={config.train.init_from} is a whole model. Give it as model.path instead.")
    return _of_checkpoint(open_checkpoint(folder))


def _of_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    config, base, serving = checkpoint.config, checkpoint.base, checkpoint.serving
    args = masked(config.data.template_args)  # format 1 stored credentials
    own_template = config.data.chat_template or args
    # A relative path moves with its project.
    moves = not Path(base.folder).is_dir() or Path(config.model_path).resolve() == Path(base.folder).resolve()
    path = base.repo or (config.model_path if moves else base.folder)
    return {
        "model": config.model.model_dump() | {"path": path, "revision": base.commit},
        "adapter": config.adapter.model_dump(),
        "data": config.data.model_dump(include={"renderer", "add_tokens"}) | {"template_args": args},
        "template": mask_defaults(serving.template) if serving and own_template else None,
    }


def _of_adapter(folder: Path, config: Config, download: bool) -> dict[str, Any]:
    top = export_root(folder)
    record = open_export(top, config.cache_dir, [*ADAPTER_FILES, str(folder.relative_to(top) / TENSORS)])
    try:
        peft = PeftSettings(folder)
    except ValueError as reason:
        raise unusable_adapter(config, reason) from None
    if export_check(top, "adapter") not in (None, peft.arithmetic):
        raise damaged_export(top, f"the scale or the tokens in {SETTINGS} are not those that were trained")
    if (top / BASE_CONFIG).exists() and not (record or config.model.overrides):
        raise UserError(
            f"The adapter in {top} was trained with the changed config in its {BASE_CONFIG}. "
            f"Put its {EXPORT_RECORD} back, or give those changes as model.overrides."
        )
    model = {"path": peft.base, "revision": peft.revision, "overrides": record.get("overrides", {})}
    if config.model.path in (None, peft.base):
        config = config.model_copy(deep=True)
        config.model.path = config.model.path or _named_base(peft, folder)
        config.model.revision = config.model.revision or peft.revision
    base = model_folder(config, weights=False, download=download)
    adapter = _adapter_settings(
        peft, folder, base, joined_overrides(record.get("overrides", {}), config.model.overrides)
    )
    adapter |= record.get("adapter", {})
    data = {key: value for key, value in record.get("data", {}).items() if key in ("renderer", "add_tokens")}
    serving = read_serving(top)
    template = mask_defaults(serving.template) if serving else None
    if not record and (top / "tokenizer.json").exists():
        tokenizer = load_tokenizer(top)
        data["add_tokens"] = _added_tokens(tokenizer, base, top)
        template = tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else None
    return {"model": model, "adapter": adapter, "data": data, "template": template}


def _named_base(peft: PeftSettings, folder: Path) -> str:
    if peft.base and (is_hub_id(peft.base) or Path(peft.base).is_dir()):
        return peft.base
    raise UserError(
        f"The adapter in {folder} names {peft.base!r} as its base model, which is not here. "
        f"Give model.path=BASE train.init_from={shlex.quote(str(folder))}."
    )


def _adapter_settings(peft: PeftSettings, folder: Path, base: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """`Start` later matches each tensor exactly, and refuses those that have no place."""
    keys = list(TensorFiles([folder / TENSORS]).shapes)
    linears = set(find_linears(build_skeleton(read_text_config(base, overrides), torch.bfloat16)))
    # A name's first part differs between a decoder and its multimodal wrapper.
    tails = {name: f".{name.partition('.')[2]}.lora_A.weight" for name in linears}
    adapted = {name for name, tail in tails.items() if any(key.endswith(tail) for key in keys)}
    whole_embeddings = any(key.endswith(".weight") and ".lora_" not in key for key in keys)
    return {
        "rank": peft.rank,
        "alpha": peft.scale * peft.rank,
        "dropout": peft.dropout,
        "targets": short_targets(adapted, linears) or None,
        "token_ids": peft.token_ids,
    } | ({"embeddings": "all"} if whole_embeddings else {})


def _added_tokens(tokenizer: Any, base: Path, folder: Path) -> list[str]:
    """Those that the tokenizer beside another trainer's adapter has, and the base's lacks."""
    theirs, known = tokenizer.get_vocab(), load_tokenizer(base).get_vocab()
    added = sorted(theirs.keys() - known.keys(), key=theirs.__getitem__)
    if (load_tokenizer(base, added).get_vocab() if added else known) != theirs:
        raise UserError(
            f"The tokenizer in {folder} is not that of {base} with tokens added. {merge_advice(PEFT_MERGE)}"
        )
    return added
