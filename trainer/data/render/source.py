"""Finds the text of the chat template, in each of the places and forms that Transformers keeps it."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from trainer.errors import UserError

logger = logging.getLogger(__name__)

PROCESSOR_FILES = ("processor_config.json", "chat_template.json")  # in the order that a processor prefers


def template_source(tokenizer: Any, given: str | None) -> str:
    """`given` is the text of the user's own file: Jinja, or JSON with a `chat_template`."""
    if given is None:
        source = _models_own(tokenizer)
    else:
        source = _from_json(given, "data.chat_template") if re.match(r'\s*\{\s*"', given) else given
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}
    if isinstance(source, dict):  # named templates, of which Transformers picks one by the presence of tools
        if "default" not in source:
            raise UserError(
                f"None of the chat templates ({', '.join(map(repr, source))}) is called 'default'. "
                "Give the one to train with as data.chat_template, in a Jinja file of its own."
            )
        plain, tools = (source.get(name, "").removesuffix("\n") for name in ("default", "tool_use"))
        source = f"{{% if tools %}}\n{tools}{{% else %}}\n{plain}{{% endif %}}" if plain and tools else plain
    if not source:
        raise UserError(
            "The model has no chat template. For a base model, set data.renderer=role_colon, "
            "or give a template file as data.chat_template."
            if given is None
            else "data.chat_template holds no template. Give a Jinja file, or a JSON file with a `chat_template`."
        )
    return str(source)


def _models_own(tokenizer: Any) -> Any:
    """The tokenizer's template, else the processor's, which a multimodal model may have in its place."""
    folder = Path(tokenizer.name_or_path)
    for path in (folder / name for name in PROCESSOR_FILES if tokenizer.name_or_path):
        if path.is_file() and (source := _from_json(path.read_bytes(), str(path))):
            if tokenizer.chat_template not in (None, source):
                logger.warning(
                    "The tokenizer's chat template is used. For the processor's: data.chat_template=%s", path
                )
            return tokenizer.chat_template or source
    return tokenizer.chat_template


def _from_json(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text).get("chat_template")
    except (ValueError, AttributeError) as error:
        raise UserError(f"{where} is not a JSON object ({error}). Copy or download the file again.") from None
