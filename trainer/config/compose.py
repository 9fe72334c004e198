"""Composes config groups and overrides. The only place that knows Hydra and OmegaConf."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from trainer.config.schema import OBJECTIVES, Config
from trainer.errors import UserError, suggest

CONF = Path(__file__).parent.parent / "conf"
DEFAULTS = Config().model_dump()
DEFAULTS["optim"]["lr"] = None  # it depends on other keys
# These can come from `train.init_from`, so a config must show whether they were given or left to their default.
INHERITABLE = {"adapter": list(DEFAULTS["adapter"]), "data": ["renderer", "chat_template"]}
UNSET = {section: DEFAULTS[section] | dict.fromkeys(keys, MISSING) for section, keys in INHERITABLE.items()}
ConfigStore.instance().store(name="schema", node=DEFAULTS | UNSET | {"precision": MISSING})
for name in OBJECTIVES:
    ConfigStore.instance().store(name, {"name": name}, group="objective")


def load_config(overrides: Sequence[str] = (), config_dir: str | None = None) -> Config:
    """Compose the built-in groups, the user's own (`config_dir` or ESPALIER_CONFIG_DIR) and the overrides."""
    config_dir = config_dir or os.environ.get("ESPALIER_CONFIG_DIR")
    search = []
    if config_dir:
        folder = Path(config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise UserError(f"The config folder {folder} does not exist.")
        search = [f"hydra.searchpath=[{json.dumps(f'file://{folder}', ensure_ascii=False)}]"]
    # An experiment's or a site's keys start at the top, with or without a `# @package _global_` line.
    overrides = [re.sub(r"^\+(exp|site)=", r"+\1@_global_=", override) for override in overrides]
    # Only the model's own config knows these keys, so they need no plus sign.
    overrides = [re.sub(r"^\+?(?=model\.overrides[.=])", "++", override) for override in overrides]
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            composed = compose("config", [*search, *overrides], return_hydra_config=True)
        experiment = composed.hydra.runtime.choices.get("exp@_global_")
        values = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        config = validate(_resolve(values))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error)) from None
    config.run.name = config.run.name or experiment or _stage_name(config)
    return config


def _stage_name(config: Config) -> str | None:
    """For a run that names no model, since it inherits one: `sft-dpo` follows `outputs/sft/final`."""
    if config.model.path or not config.train.init_from:
        return None
    source = Path(config.train.init_from).expanduser().resolve()
    inside = re.fullmatch(r"final|(checkpoint|snapshot)-\d+", source.name)
    return f"{(source.parent if inside else source).name}-{config.objective.name}"


def _resolve(composed: DictConfig) -> Any:
    """Plain values, less the inheritable keys and the precision, if not given. Interpolations see their defaults."""
    keys = [(section, key) for section in INHERITABLE for key in INHERITABLE[section]] + [("", "precision")]
    nodes = {section: composed.get(section) for section in INHERITABLE} | {"": composed}
    unset = [(at, key) for at, key in keys if OmegaConf.is_dict(nodes[at]) and OmegaConf.is_missing(nodes[at], key)]
    for section, key in unset:
        nodes[section][key] = DEFAULTS.get(section, DEFAULTS)[key]
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    for section, key in unset:
        del (values[section] if section else values)[key]
    return values


def dump_config(config: Config) -> str:
    """The text of a run's config.yaml."""
    return yaml.safe_dump(config.recorded(), sort_keys=False, allow_unicode=True)


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys with their values."""
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def validate(values: Any) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as invalid:
        errors = invalid.errors()
    first = errors[0]
    if first["type"] == "extra_forbidden":
        key, _ = next(flatten({".".join(map(str, first["loc"])): first["input"]}))
        raise UserError(_unknown_key(key))
    # A union reports each of its members, at the key followed by the member's type.
    key = ".".join(_given_part(values, first["loc"]))
    reasons = dict.fromkeys(
        re.sub(r"^Value error, |^Input should be |, unable to .*", "", error["msg"])
        for error in errors
        if ".".join(_given_part(values, error["loc"])) == key
    )
    if first["type"] == "value_error":
        raise UserError(f"{key + ': ' if key else ''}{next(iter(reasons))}.")
    raise UserError(f"{key}={first['input']!r} is not valid. Expected: {', or '.join(reasons)}.")


def _given_part(values: Any, location: Sequence[str | int]) -> Iterator[str]:
    for part in location:
        keys = range(len(values)) if isinstance(values, list) else values if isinstance(values, dict) else ()
        if part in keys:
            values = values[part]
            yield str(part)


def _unknown_key(key: str) -> str:
    return f"Unknown key '{key}'. {suggest(key, dict(flatten(DEFAULTS)))}"


def _explain(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group}={name}. {suggest(name, error.options)} Choices: {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        key, _, value = error.override.partition("=")
        return f"Cannot read '{error.override}'. Write KEY=VALUE, and quote unusual values: \"{key}='{value}'\"."
    if match := re.match(r"Could not override '([^']+)'", text):
        return "Choose an experiment with a plus sign: +exp=NAME." if match[1] == "exp" else _unknown_key(match[1])
    return text
