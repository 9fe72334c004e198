"""A chat template, compiled once and run as Transformers runs it, and the defaults that are stored with it."""

import ast
import datetime
import json
import re
from types import BuiltinMethodType
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, nodes
from jinja2.runtime import Context, Macro
from transformers.utils.chat_template_utils import _compile_jinja_template

from trainer.data.chat import REASONING_FIELDS, RESERVED_ARGS, BadRow, Message
from trainer.data.render.options import RenderOptions
from trainer.data.render.source import template_source
from trainer.errors import UserError, suggest
from trainer.utils.credentials import MASKED, masked

Json = dict[str, Any]
_DICT_ATTRIBUTES = frozenset(dir(dict))
_DEFAULT = re.compile(r"^(\{% set (?P<name>\w+) = (?P=name) if (?P=name) is defined else )(?P<value>.*) %\}$", re.M)


class Refusal(BadRow):
    """The template raised an error."""


class Template:
    def __init__(self, tokenizer: Any, options: RenderOptions) -> None:
        self.source = template_source(tokenizer, options.chat_template)
        environment = _environment()
        try:
            tree = environment.parse(self.source)
            self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            self._compiled = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja: line {error.lineno}: {error.message}. "
                "Give a corrected file as data.chat_template."
            ) from None
        self.arguments = readable = self.names.difference(RESERVED_ARGS)
        for name in options.template_args.keys() - readable:
            raise UserError(f"data.template_args: the chat template takes no '{name}'. {suggest(name, readable)}")
        today = datetime.datetime.fromisoformat(options.date)
        self._variables = {
            **environment.globals,
            **tokenizer.special_tokens_map,
            "documents": None,
            "strftime_now": lambda format: today.strftime(format),
        }
        # The forms of a message that this template reads, found by probing it.
        self.content_as_parts = False
        self.arguments_as_text = False

    def render(self, messages: list[Json], tools: list[Json] | None, args: Json, prompt: bool) -> str:
        variables = {**self._variables, **args, "messages": messages, "tools": tools}
        variables["add_generation_prompt"] = prompt
        try:
            return "".join(self._compiled.root_render_func(self._compiled.new_context(variables, shared=True)))
        except Exception as error:  # a template is a program, and can fail in any way
            raise Refusal(f"the chat template says: {str(error)[:200]!r}") from None

    def message(self, message: Message) -> Json:
        """A message as the template reads it."""
        content = [{"type": "text", "text": message.content}] if self.content_as_parts else message.content
        result = {"role": message.role, "content": content, **message.extra}
        if message.reasoning:
            result |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
        for call in message.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
            entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
            result.setdefault("tool_calls", []).append({"id": call.id, **entry} if call.id else entry)
        return result


def with_defaults(source: str, args: Json) -> str:
    """A template that uses `args` wherever its caller gives no other value."""
    lines = [f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n" for name, value in args.items()]
    return "".join(lines) + source


def _environment() -> Environment:
    """Our own copy of Transformers' sandbox, with the same rules but quicker to apply them."""
    environment = _compile_jinja_template("").environment.overlay()
    checked_getattr, checked_call = environment.getattr, environment.call
    is_safe = environment.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def get_attribute(obj: Any, name: str) -> Any:
        if type(obj) is dict and name not in _DICT_ATTRIBUTES:
            return obj[name] if name in obj else environment.undefined(obj=obj, name=name)
        return checked_getattr(obj, name)

    def is_safe_attribute(obj: Any, name: str, value: Any) -> bool:
        key = type(obj), name  # all that the sandbox's verdict depends on
        if key not in verdicts:
            verdicts[key] = is_safe(obj, name, value)
        return verdicts[key]

    def call(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The sandbox allows every macro, and every string method that it let the template reach.
        kind = type(function)
        if kind is not Macro and not (kind is BuiltinMethodType and type(function.__self__) is str):
            return checked_call(context, function, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(context.eval_ctx, *args, **kwargs) if kind is Macro else function(*args, **kwargs)

    environment.getattr, environment.call = get_attribute, call
    environment.is_safe_attribute = is_safe_attribute
    return environment


def mask_defaults(template: str) -> str:
    return _DEFAULT.sub(_mask, template)


def masked_arguments(template: str) -> list[str]:
    """The arguments whose defaults are masked, so that the template's caller has to give them."""
    return list(dict.fromkeys(line["name"] for line in _DEFAULT.finditer(template) if MASKED in line["value"]))


def check_unmasked(template: str, args: dict[str, Any]) -> None:
    """Rendering with a mask would give other tokens than were trained on."""
    values = dict.fromkeys(masked_arguments(template), MASKED) | args
    if names := [name for name, value in values.items() if MASKED in repr(value)]:
        raise UserError(
            f"The chat template reads {', '.join(names)}, which held a credential in training and was stored masked. "
            f"Give the whole value again: {' '.join(f'+data.template_args.{name}=...' for name in names)}"
        )


def _mask(line: re.Match[str]) -> str:
    try:
        value = {line["name"]: ast.literal_eval(line["value"])}
    except ValueError, SyntaxError, TypeError:  # an expression of the template's own
        return line[0]
    return line[0] if masked(value) == value else f"{line[1]}{masked(value)[line['name']]!r} %}}"
