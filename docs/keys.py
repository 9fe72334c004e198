"""Writes docs/keys.md from the schema and the meanings in docs/keys.yaml: `python docs/keys.py`."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from trainer.config.compose import CONF
from trainer.config.data import Source
from trainer.config.schema import Config

PAGE = Path(__file__).with_suffix(".md")
MEANINGS = yaml.safe_load(PAGE.with_suffix(".yaml").read_bytes())
INTRODUCTION = """\
# Keys

Set a key on the command line, as in `optim.lr=1e-4`, or in an [experiment](configuration.md#experiments). A key with no
default is unset (`null`). `python docs/keys.py` generates this page from the schema in `trainer/config/`.
"""
SOURCE = "Entries of data.path"
GUIDES = {
    "model": "[Models](training.md#models) and [overrides](configuration.md#changing-the-models-config)",
    "kernels": "[GPUs](gpu.md)",
    "adapter": "[Untrained tokens](training.md#untrained-tokens)",
    "data": "[Data](data.md) and [Rendering](rendering.md)",
    "data.columns": "[Shapes](data.md#shapes)",
    SOURCE: "[Mixes and order](data.md#mixes-and-order)",
    "packing": "[Packing](training.md#packing)",
    "parallel": "[Engines](training.md#engines) and [Memory](memory.md)",
    "objective": "[Preferences](training.md#preferences)",
    "checkpoint": "[Checkpoints](checkpoints.md)",
    "cache": "[The cache](data.md#the-cache)",
    "wandb": "[Metrics](metrics.md#wandb)",
    "profile": "[Profiler traces](metrics.md#profiler-traces)",
    "plan": "[Memory](memory.md) and its [cards](memory.md#cards)",
    "slurm": "[SLURM](slurm.md)",
}
TYPES = {"boolean": "`true`, `false`", "object": "mapping"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def sections(section: type[BaseModel] = Config, name: str = "") -> dict[str, type[BaseModel]]:
    """A section and all those inside it, by dotted name."""
    found = {name: section}
    for key, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            found |= sections(type(field.default), f"{name}.{key}".lstrip("."))
    return found


def own_keys(section: type[BaseModel]) -> list[str]:
    """Its fields, less the sections that have a table of their own."""
    fields = section.model_fields.items()
    return [key for key, field in fields if section is Source or not isinstance(field.default, BaseModel)]


def allowed(schema: dict[str, Any]) -> str:
    """A JSON schema in words."""
    if "anyOf" in schema:
        return ", or ".join(allowed(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    kind = schema.get("type", "object")
    if kind == "array":
        return "list of " + re.sub(r"^(integer|number|string|mapping)", r"\1s", allowed(schema["items"]))
    bounds = " and ".join(f"{sign} {schema[name]:g}" for name, sign in BOUNDS.items() if name in schema)
    return f"{TYPES.get(kind, kind)} {bounds}".strip()


def literal(value: Any) -> str:
    """A default, as an override spells it."""
    if value is None or isinstance(value, BaseModel):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return "`" + re.sub(r"\.0$|(?<=e-)0", "", text) + "`"


def table(title: str, section: type[BaseModel], prefix: str) -> str:
    schemas, meanings = section.model_json_schema()["properties"], MEANINGS[title]
    lines = [f"## {title}", ""]
    notes = [f"`{title}=NAME` is short for `{title}.name=NAME`."] if is_group(title, section) else []
    if notes := notes + ([f"See {GUIDES[title]}."] if title in GUIDES else []):
        lines += [" ".join(notes), ""]
    lines += ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for key in own_keys(section):
        field = section.model_fields[key]
        default = "required" if field.is_required() else literal(field.default)
        lines.append(f"| `{prefix}{key}` | {allowed(schemas[key])} | {default} | {meanings[key]} |")
    return "\n".join(lines) + "\n"


def is_group(name: str, section: type[BaseModel]) -> bool:
    """Objectives are registered from their package, so they have no folder of YAML files."""
    return "name" in section.model_fields and (name == "objective" or (CONF / name).is_dir())


def page() -> str:
    parts = [INTRODUCTION]
    for name, section in sections().items():
        parts.append(table(name or "Top level", section, name and f"{name}."))
        if name == "data.columns":
            parts.append(table(SOURCE, Source, ""))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
