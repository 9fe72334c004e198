"""Tokenizers for the trl package's templates, and short ways to write and read chats."""

import functools
import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trainer.data.chat import BadRow, parse_chat
from trainer.data.render import Renderer, RenderOptions

TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
    if "_training" not in path.stem
}
BOS, EOS = "<s>", "</s>"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPECIAL = re.compile(
    rf"<[|{_BAR}][^<>'\s]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{{4,}}\]|</?assistant>|</?tool_call>"
)
DEEPSEEK_END = f"<{_BAR}end\N{LOWER ONE EIGHTH BLOCK}of\N{LOWER ONE EIGHTH BLOCK}sentence{_BAR}>"


def byte_tokenizer(template, **special_tokens):
    """One token for each byte and each special token that the template writes. Its EOS is a base model's."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    built = ["<|user|>", "<|assistant|>", "<|system|>"]  # Phi-4 puts these together from the role
    core.add_special_tokens(sorted({*_SPECIAL.findall(template or ""), *built}))
    core.add_tokens(["<think>", "</think>"])
    special_tokens = {"bos_token": BOS, "eos_token": EOS} | special_tokens
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special_tokens)


@functools.cache
def tokenizer_for(name):
    return byte_tokenizer(TEMPLATES[name])


class Kit:
    def __init__(self, tokenizer, eos_ids=(), **options):
        self.tokenizer = tokenizer_for(tokenizer) if isinstance(tokenizer, str) else tokenizer
        self.renderer = Renderer(self.tokenizer, RenderOptions(**options), eos_ids)

    def turns(self, messages, tools=None, template_args=None):
        [result] = self.renderer.render([parse_chat(messages, tools, template_args)])
        if isinstance(result, BadRow):
            raise result
        return result

    def context(self, turn):
        return self.tokenizer.decode(turn.tokens[~turn.trained])

    def target(self, turn):
        return self.tokenizer.decode(turn.tokens[turn.trained])

    def targets(self, *chat):
        return [self.target(turn) for turn in self.turns(*chat)]

    def tokens(self, *chat):
        return [(turn.tokens.tolist(), turn.trained.tolist()) for turn in self.turns(*chat)]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def reply(content, reasoning=None, calls=(), **fields):
    optional = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content, **{k: v for k, v in optional.items() if v}, **fields}


def call(name, **arguments):
    return {
        "id": name[:9].ljust(9, "0"),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def result(name, content):
    return {"role": "tool", "tool_call_id": call(name)["id"], "name": name, "content": content}


def tool(name, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": "Looks up.", "parameters": parameters},
    }


TOOLS = [tool("weather", city="string"), tool("clock", zone="string")]
WEATHER, CLOCK = call("weather", city="Oslo"), call("clock", zone="CET")
_ASK, _SNOW, _NOON = user("What is it like?"), result("weather", "snow"), result("clock", "noon")
# name -> (messages, tools)
CHATS = {
    "plain": ([system("Be brief."), user("One?"), reply("First."), user("Two?"), reply("Second.")], None),
    "reasoning": ([user("One?"), reply("First.", "Ponder."), user("Two?"), reply("Second.", "Muse.")], None),
    "mixed": ([user("One?"), reply("First.", "Ponder."), user("Two?"), reply("Second.")], None),
    "call": ([system("Be brief."), _ASK, reply("", calls=[WEATHER]), _SNOW, reply("Cold.")], TOOLS),
    "parallel": ([_ASK, reply("", calls=[WEATHER, CLOCK]), _SNOW, _NOON, reply("Cold.")], TOOLS),
    "text_call": ([_ASK, reply("Checking.", calls=[WEATHER]), _SNOW, reply("Cold.")], TOOLS),
    "reasoning_call": ([_ASK, reply("", "Ponder.", [WEATHER]), _SNOW, reply("Cold.", "Muse.")], TOOLS),
    "everything": ([_ASK, reply("Checking.", "Ponder.", [WEATHER]), _SNOW, reply("Cold.", "Muse.")], TOOLS),
}
