"""Messages as people write them."""

import json
import subprocess
import sys

import pytest

from tests.render.kit import TOOLS, reply, user
from trainer.data.chat import BadRow, Message, ToolCall, parse_chat

CALLED = Message("assistant", "", tool_calls=(ToolCall("f", {"x": 1}),))


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"role": " Human ", "content": "Q"}, Message("user", "Q")),
        ({"Role": "developer", "Content ": "S"}, Message("system", "S")),
        ({"role": "GPT", "content": 42}, Message("assistant", "42")),
        (reply(0), Message("assistant", "0")),
        (reply(1.5, weight=0.0), Message("assistant", "1.5", trained=False)),
        (reply(None, refusal="No.", annotations=[], audio=None), Message("assistant", "No.")),
        (reply("<think>\n\n</think>\n\nA"), Message("assistant", "A")),
        (user("What is <think> for?"), Message("user", "What is <think> for?")),
        (user([{"type": "text", "text": "a", "image": None}, "b", {"text": "c"}]), Message("user", "abc")),
        ({"role": "tool", "content": {"é": [1]}}, Message("tool", '{"é": [1]}')),
        ({"role": "tool", "content": []}, Message("tool", "[]")),
        ({"role": "tool", "content": [{"type": "file"}]}, Message("tool", '[{"type": "file"}]')),
        ({"role": "function", "name": "f", "content": "r"}, Message("tool", "r", extra={"name": "f"})),
        (reply(None, calls=[{"name": "f", "arguments": '{"x": 1}'}]), CALLED),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": {"x": 1}}}, CALLED),
        (reply("", tool_calls='[{"function": {"name": "f", "parameters": {"x": 1}}}]'), CALLED),
    ],
)
def test_spellings(raw, message):
    assert parse_chat([raw]).messages == [message]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ("hello", "must be an object"),
        ({"role": "narrator", "content": "x"}, "`role` is 'narrator'"),
        ({"role": "user", "contnet": "x"}, "no `content`.*contnet"),
        (user([{"type": "image_url", "image_url": {"url": "a.png"}}]), "image_url"),
        (user([{"type": "input_audio"}]), "input_audio"),
        (user("Q") | {"images": ["a.png"]}, "images"),
        (user([{"type": "tool_use", "name": "f"}]), "tool_use"),
        (user("Q") | {"reasoning": "R"}, "user message has reasoning"),
        (reply(float("nan")), "must be text"),
        (reply("<think>R and no end"), "left open"),
        (reply("<think>R<think>R</think>A"), "left open"),
        (reply("<think>R</think>A</think>B"), "closed twice"),
        (reply("R</think>A</think>B"), "closed twice"),
        (reply("A", "R</think>S"), "closed twice"),
        (reply("Well <think>R</think>A"), "text before <think>"),
        (reply("<think>S</think>A", "R"), "different reasoning"),
        (reply("A", "R", thinking="S"), "different reasoning"),
        (reply("A", thought="R"), "`thought` would be lost"),
        (reply("A", weight=0.5), "0 or 1"),
        (reply("", calls=[{"name": "f", "arguments": "{x: 1"}]), "`arguments`.*not valid JSON"),
        (reply("", calls=[{"name": "f", "arguments": [1]}]), "must be a JSON object"),
        (reply("", calls=[{"name": "f", "input": {"x": 1}}]), "`input`.*would be lost"),
        (reply("", calls=[{"arguments": {}}]), "function `name`"),
    ],
)
def test_bad_messages(raw, cause):
    with pytest.raises(BadRow, match=f"^message 2: .*{cause}"):
        parse_chat([user("Q"), raw])


def test_tools_in_every_form():
    bare = [tool["function"] for tool in TOOLS]
    flat = [{"type": "function", **function} for function in bare]
    stored = [function | {"parameters": json.dumps(function["parameters"])} for function in bare]
    for tools in (TOOLS, json.dumps(TOOLS), bare, flat, stored, list(map(json.dumps, TOOLS))):
        assert json.dumps(parse_chat([user("Q")], tools).tools) == json.dumps(TOOLS)
    assert [parse_chat([user("Q")], tools).tools for tools in (None, "", "[]", [])] == [None] * 4


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (([],), "at least one message"),
        (("not json",), "not valid JSON"),
        (([user("Q")], [1]), "`tools`"),
        (([user("Q")], None, [1]), "must be an object"),
        (([user("Q")], None, {"messages": []}), "cannot be a template argument"),
    ],
)
def test_bad_rows(row, cause):
    with pytest.raises(BadRow, match=cause):
        parse_chat(*row)


def test_rendering_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, trainer.data.render; sys.exit('torch' in sys.modules)"],
        check=True,
    )
