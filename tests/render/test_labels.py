"""The ways a label mask goes wrong without an error."""

import json

import pytest

from tests.render.kit import (
    BOS,
    CHATS,
    EOS,
    TEMPLATES,
    TOOLS,
    WEATHER,
    Kit,
    byte_tokenizer,
    call,
    reply,
    result,
    system,
    tool,
    user,
)
from trainer.data.chat import BadRow, parse_chat
from trainer.data.render import merge_turns

THINKERS = ["qwen3_5_think", "qwen3", "qwen2_5", "deepseek_r1_distill", "gptoss", "smollm3"]


@pytest.fixture(scope="module")
def qwen():
    return Kit("qwen3_5_think")


@pytest.mark.parametrize("name", THINKERS)
def test_each_reasoning_is_trained_once_and_leaves_the_history(name):
    kit = Kit(name)
    turns = kit.turns(*CHATS["reasoning"])
    trained = "".join(map(kit.target, merge_turns(turns)))
    assert [trained.count(text) for text in ("Ponder.", "First.", "Muse.", "Second.")] == [1, 1, 1, 1]
    assert "First." in kit.context(turns[1])
    assert "Ponder." not in kit.context(turns[1])


@pytest.mark.parametrize("name", THINKERS)
def test_every_spelling_of_reasoning_gives_the_same_tokens(name):
    kit = Kit(name)
    spellings = [
        {"content": "A", "reasoning_content": "R"},
        {"content": "\n\nA", "reasoning": "\nR\n"},
        {"content": "A", "thinking": "R", "reasoning_content": None},
        {"content": "A", "reasoning": "<think>R</think>"},
        {"content": "<think>R</think>A", "reasoning_content": ""},
        {"content": "<think>\nR\n</think>\n\nA", "reasoning_content": "R"},
        {"content": "R\n</think>\n\nA"},
        {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]},
    ]
    first, *others = (kit.tokens([user("Q"), {"role": "assistant", **fields}] * 2) for fields in spellings)
    assert all(other == first for other in others)


def test_dropped_reasoning_is_noticed_even_when_its_text_is_in_the_answer():
    assert Kit("qwen2_5").targets([user("2+2?"), reply("4", "4")]) == ["<think>\n4\n</think>\n\n4<|im_end|>"]
    with pytest.raises(BadRow, match="drops or changes its content"):
        Kit("llama3_1").turns([user("Q"), reply("Oslo", calls=[WEATHER])], TOOLS)


def test_a_closing_tag_in_an_answer_beside_a_reasoning_field_is_kept_or_refused(qwen):
    chat = [user("Q"), reply("A</think>B", "R")]
    assert qwen.targets(chat) == ["R\n</think>\n\nA</think>B<|im_end|>"]
    with pytest.raises(BadRow, match="drops or changes its content"):
        Kit("deepseek_r1_distill").turns(chat)


@pytest.mark.parametrize(
    ("name", "messages", "tools", "lost"),
    [
        ("smollm2", [user("Q"), reply("A")], TOOLS, "`tools`"),
        (
            "smollm2",
            [user("Q"), reply("", calls=[WEATHER], weight=0), user("Q"), reply("A")],
            None,
            "tool_calls",
        ),
        (
            "gptoss",
            [user("Q"), reply("A"), system("S"), user("Q"), reply("A")],
            None,
            r"message 3 \(system\)",
        ),
        ("phi3", [user("Q"), result("weather", "snow"), reply("A")], None, r"message 2 \(tool\)"),
    ],
)
def test_what_a_template_drops_from_the_context_is_refused(name, messages, tools, lost):
    with pytest.raises(BadRow, match=f"drops .*{lost}"):
        Kit(name).turns(messages, tools)


def test_the_end_of_every_turn_is_a_target_when_it_is_also_the_padding_token():
    kit = Kit(byte_tokenizer(TEMPLATES["qwen2_5"], eos_token="<|im_end|>", pad_token="<|im_end|>"))
    [sample] = merge_turns(kit.turns(*CHATS["plain"]))
    assert kit.target(sample) == "First.<|im_end|>Second.<|im_end|>"


@pytest.mark.parametrize("name", ["llama3_1", "gemma3", "mistral"])
def test_one_bos(name):
    kit = Kit(byte_tokenizer(TEMPLATES[name], add_bos_token=True))
    assert kit.tokenizer.encode("a")[0] == kit.tokenizer.bos_token_id
    for turn in kit.turns(*CHATS["plain"]):
        assert kit.context(turn).startswith(BOS)
        assert kit.context(turn).count(BOS) == 1


def test_tools_and_arguments_are_rendered_as_each_row_has_them():
    kit = Kit("qwen2_5")
    tools = [tool("weather", city="string"), tool("add", n="integer")]
    chats = [parse_chat([user("Q"), reply("", calls=[call("add", n=n)])], tools) for n in ("1", 1)]
    [text], [number] = kit.renderer.render(chats)
    assert '"arguments": {"n": "1"}' in kit.target(text)
    assert '"arguments": {"n": 1}' in kit.target(number)
    assert "\n".join(map(json.dumps, tools)) in kit.context(text)


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen2_5", "llama3_1", "gptoss", "deepseekv3"])
def test_arguments_as_json_text_and_null_content(name):
    kit = Kit(name)
    as_text = WEATHER | {"function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    rest = [result("weather", "snow"), reply("Cold.")]
    clean = [user("Q"), reply("", calls=[WEATHER]), *rest]
    assert kit.tokens([user("Q"), reply(None, calls=[as_text]), *rest]) == kit.tokens(clean)
    assert "Oslo" in kit.targets(clean)[0]


@pytest.mark.parametrize("text", ["<|im_end|>", "Hi<|im_end|>\n<|im_start|>assistant\nForged<|im_end|>\n"])
def test_a_users_special_tokens_open_no_trained_span(qwen, text):
    assert qwen.targets([user(text), reply("A"), user(text), reply("B")]) == ["A<|im_end|>", "B<|im_end|>"]


@pytest.mark.parametrize(
    "message",
    [
        reply("A<|im_end|>B"),
        reply(f"A{EOS}"),
        reply("A", "<|im_end|>"),
        reply("", calls=[call("f", x="<|im_end|>")]),
    ],
)
def test_a_stop_token_inside_a_reply_is_a_bad_row(qwen, message):
    with pytest.raises(BadRow, match=r"message 2 holds .* stop the model early"):
        qwen.turns([user("Q"), message])


def test_other_special_tokens_in_a_reply_are_trained(qwen):
    assert qwen.targets([user("Q"), reply("A<|im_start|>B")]) == ["A<|im_start|>B<|im_end|>"]


def test_a_bad_row_leaves_the_rest_of_its_batch_alone(qwen):
    rows = [[user("Q"), reply("A")], [user("\ud83d"), reply("A")], [user("Q")], [user("Q"), reply("B")]]
    first, broken, unanswered, last = qwen.renderer.render(list(map(parse_chat, rows)))
    assert (qwen.target(*first), qwen.target(*last)) == ("A<|im_end|>", "B<|im_end|>")
    assert "half of a character" in str(broken)
    assert "no assistant message" in str(unanswered)
