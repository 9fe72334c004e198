"""A model's config.json with `model.overrides` applied. Data, training and exports all read it through here."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.errors import UserError, suggest

Values = dict[str, Any]

ROPE_SPELLINGS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor")
UNSCALED_ROPE = {"rope_type", "rope_theta", "partial_rotary_factor"}
YARN_EXTRAS = {"mscale", "mscale_all_dim", "truncate"}  # which Transformers reads, but `RopeParameters` omits
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
MOST_RESERVED = 2  # rows of a position table that come before position 0, as in OPT and RoBERTa
FIXED = ("model_type", "transformers_weights", "configuration_files", "quantization_config", "dtype", "torch_dtype")


@contextmanager
def rejected_as(what: str) -> Iterator[None]:
    """Transformers rejects bad values with any kind of exception, from wherever it first uses them."""
    try:
        yield
    except UserError, MemoryError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split("\n\n")[0].split()).rstrip(".")
        raise UserError(f"{what}: {type(error).__name__}: {reason}.") from None


def read_model_config(folder: Path, overrides: Values | None = None) -> Any:
    from transformers import AutoConfig

    with rejected_as(f"Cannot read the model's config. Correct {folder / 'config.json'}"):
        published = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        published.get_text_config()
    if not overrides:
        return published
    with rejected_as(f"Transformers rejects model.overrides={json.dumps(overrides)}"):
        return type(published).from_dict(_apply(overrides, folder, published), name_or_path=folder)


def overridden_json(folder: Path, overrides: Values) -> Values:
    """The content of a config.json that Transformers reads as `read_model_config` does."""
    return _apply(overrides, folder, read_model_config(folder))


def joined_overrides(first: Values, then: Values) -> Values:
    """`then` on top of `first`, key by key. A new type of rotary scaling replaces the old one's parameters."""
    if first.get("rope_type") not in (None, then.get("rope_type", first.get("rope_type"))):
        first = {key: value for key, value in first.items() if key in UNSCALED_ROPE}
    nested = [key for key in then if isinstance(then[key], dict) and isinstance(first.get(key), dict)]
    return first | then | {key: joined_overrides(first[key], then[key]) for key in nested}


def rope_tables(config: Any) -> list[Values]:
    """A decoder's rotary parameters: none, one set, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope] * bool(rope)


def has_dynamic_rope(config: Any) -> bool:
    """Whether the rotary frequencies depend on the input's length."""
    return any(rope["rope_type"] in ("dynamic", "longrope") for rope in rope_tables(config))


def context_length(config: Any) -> int | None:
    """The length that a decoder was made for. Rotary scaling stretches it, by vLLM's rule."""
    length = getattr(config, "max_position_embeddings", None)
    if not length or length < 0:
        return None
    stretched = [length]
    for rope in rope_tables(config):
        # Gemma 3, whose linear scaling is for some layers only, publishes the stretched length.
        if rope["rope_type"] == "yarn" or (
            rope["rope_type"] in ("linear", "dynamic") and rope is config.rope_parameters
        ):
            stretched.append(int(rope.get("original_max_position_embeddings", length) * (rope["factor"] or 1)))
    return int(max(stretched))


def _apply(overrides: Values, folder: Path, published: Any) -> Values:
    """Of a multimodal model, a key is the text decoder's, whether or not it is given under `text_config`."""
    values: Values = json.loads((folder / "config.json").read_bytes())
    decoder = published.get_text_config()
    nest = next((name for name in published.sub_configs if getattr(published, name) is decoder), None)
    own = values.setdefault(nest, {}) if nest else values
    given = {key: value for key, value in overrides.items() if key != nest} | overrides.get(nest or "", {})
    if rope_tables(decoder) and (rotary := {key: given.pop(key) for key in ROPE_SPELLINGS if key in given}):
        _write_rope(own, _changed_rope(decoder, rotary))
    known = decoder.to_dict()
    count = next((given[key] for key in LAYER_COUNTS if key in given), None)
    for key in (key for key in known if count and key.endswith(("layer_types", "_layers"))):
        if isinstance(known[key], list) and len(known[key]) == decoder.num_hidden_layers:  # an entry for each layer
            given.setdefault(key, known[key][:count])
    for key, value in given.items():
        if key in FIXED:
            raise UserError(f"model.overrides.{key} cannot be changed: it describes the checkpoint. Leave it out.")
        name = decoder.attribute_map.get(key, key)
        own.pop(key, None)
        own[name] = _merged(known, name, value, "model.overrides")
        if nest and name in values:  # such as tie_word_embeddings, which both levels hold
            values[name] = own[name]
    return values


def _merged(known: Values, key: str, value: Any, where: str) -> Any:
    _check_key(key, known, where)
    if not (isinstance(value, dict) and isinstance(known[key], dict)):
        return value
    return known[key] | {name: _merged(known[key], name, each, f"{where}.{key}") for name, each in value.items()}


def _check_key(key: str, known: Collection[str], where: str) -> None:
    if key not in known:
        raise UserError(f"{where}.{key} is no key of this model's config. {suggest(key, known)}")


def _changed_rope(decoder: Any, rotary: Values) -> Values:
    """Old and new spellings mean the same. With a set for each type of layer, bare keys are for full attention."""
    changes: Values = {}
    for key, value in rotary.items():
        changes |= {key: value} if key in UNSCALED_ROPE else {"rope_type": "default"} if value is None else value
    rope = decoder.rope_parameters
    if not (layer_types := [key for key, value in rope.items() if isinstance(value, dict)]):
        return _changed_table(decoder, rope, changes)
    nested = {name: changes.pop(name) for name in layer_types if name in changes}
    if changes:
        _check_key(
            "full_attention" if "full_attention" in rope else min(changes), rope, "model.overrides.rope_parameters"
        )
        nested["full_attention"] = nested.get("full_attention", {}) | changes
    return dict(rope) | {name: _changed_table(decoder, rope[name], each) for name, each in nested.items()}


def _changed_table(decoder: Any, table: Values, changes: Values) -> Values:
    """A new type of scaling replaces the old one's parameters. The base frequency stays unless it is given."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

    where, kept = "model.overrides.rope_parameters", UNSCALED_ROPE | set(decoder.ignore_keys_at_rope_validation or ())
    changes = {"rope_type" if key == "type" else key: value for key, value in changes.items()}
    for key in changes:
        _check_key(key, {*RopeParameters.__annotations__, *YARN_EXTRAS, *kept, *table}, where)
    kind, kinds = changes.get("rope_type", table["rope_type"]), ["default", *ROPE_INIT_FUNCTIONS]
    if kind not in kinds:
        raise UserError(f"{where}.rope_type={kind} is not valid. Choices: {', '.join(kinds)}.")
    if kind == "default" and (idle := changes.keys() - kept):
        raise UserError(f"{where}.{min(idle)} does nothing without scaling. Set {where}.rope_type, such as yarn.")
    if not (changes.get("factor") or 1) >= 1 or changes.get("factor") == 0:
        raise UserError(f"{where}.factor={changes['factor']} is not valid. Expected: at least 1.")
    same = kind == table["rope_type"]
    table = {key: value for key, value in table.items() if key in kept or (same and key != "type")} | changes
    if kind == "yarn":  # Transformers assumes it, but vLLM needs it written down
        table.setdefault("original_max_position_embeddings", decoder.max_position_embeddings)
    return table


def _write_rope(values: Values, rope: Values) -> None:
    """A file in Transformers 4's spelling keeps it too, so that a reader of that age sees the change."""
    old_spelling = "rope_parameters" not in values and "rope_type" in rope
    values.pop("rope_scaling", None)  # it would take precedence
    values["rope_parameters"] = rope
    values |= {key: rope[key] for key in values.keys() & rope.keys() - {"rope_type"}}
    if old_spelling and rope["rope_type"] != "default":
        values["rope_scaling"] = dict(rope)


def position_limit(lm: Any) -> int | None:
    """The longest input of a model that looks positions up in a table. Others run at any length."""
    from torch import nn

    config = lm.config
    if config.model_type == "mpt":  # its table of ALiBi biases is made in each forward pass
        return int(config.max_seq_len)
    length = getattr(config, "max_position_embeddings", None)
    if not length or rope_tables(config):
        return None
    for module in lm.modules():
        if hasattr(module, "make_weights"):  # XGLM's table grows as needed
            continue
        learned = isinstance(module, nn.Embedding) and module is not lm.get_input_embeddings()
        for table in [module.weight] if learned else module.buffers(recurse=False):
            if table.ndim == 2 and 0 <= len(table) - length <= MOST_RESERVED:
                padding = module.padding_idx if learned else None  # positions count on from there
                return int(length if padding is None else min(length, len(table) - padding - 1))
    return None
