"""What is trained, thinking modes, template arguments, role_colon, plain text and merging."""

import numpy as np
import pytest

from tests.render.kit import BOS, CHATS, EOS, TEMPLATES, TOOLS, Kit, byte_tokenizer, reply, system, user
from trainer.data.chat import BadRow
from trainer.data.render import Turn, merge_turns
from trainer.errors import UserError

QWEN = "qwen3_5_think"
PLAIN, THOUGHT = [user("Q"), reply("A")], [user("Q"), reply("A", "R")]


def test_last_turn_only():
    assert Kit(QWEN, train_on="last").targets(*CHATS["plain"]) == ["Second.<|im_end|>"]


def test_weight_zero_keeps_a_reply_as_context():
    kit, chat = Kit(QWEN), [user("Q"), reply("Wrong.", weight=0), user("Again"), reply("Right.")]
    [turn] = kit.turns(chat)
    assert "Wrong." in kit.context(turn)
    assert kit.target(turn) == "Right.<|im_end|>"
    with pytest.raises(BadRow, match="weight: 0"):
        Kit(QWEN, train_on="all").turns(chat)


def test_a_reply_needs_a_prompt():
    with pytest.raises(BadRow, match="no prompt"):
        Kit(QWEN).turns([reply("Hello"), *PLAIN])


@pytest.mark.parametrize("name", [QWEN, "qwen2_5", "gptoss", "smollm3", "deepseek_r1_distill", "glm4_7", None])
def test_all_tokens_are_trained_once(name):
    kit = Kit(name or QWEN, train_on="all", renderer="chat_template" if name else "role_colon")
    chat = [system("Rules."), *CHATS["mixed"][0], user("Three?"), reply("Third.", "Muse."), user("Bye.")]
    trained = "".join(map(kit.target, merge_turns(kit.turns(chat))))
    said = ["Rules.", "One?", "Ponder.", "First.", "Two?", "Second.", "Three?", "Muse.", "Third.", "Bye."]
    assert {text: trained.count(text) for text in said} == dict.fromkeys(said, 1)


@pytest.mark.parametrize("kind", ["plain", "parallel"])
def test_all_tokens_is_the_whole_chat_where_history_is_not_rewritten(kind):
    kit, (messages, tools) = Kit("qwen2_5", train_on="all"), CHATS[kind]
    [sample] = merge_turns(kit.turns(messages, tools))
    assert sample.tokens.tolist() == kit.tokenizer.apply_chat_template(messages, tools=tools)["input_ids"][:-1]
    assert sample.trained.tolist() == [False] + [True] * (len(sample.tokens) - 1)


def test_all_tokens_resumes_after_the_rewritten_reply():
    assert Kit(QWEN, train_on="all").targets(*CHATS["reasoning"])[1] == (
        "\n<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n<think>\nMuse.\n</think>\n\nSecond.<|im_end|>"
    )


@pytest.mark.parametrize("options", [{"thinking": "on"}, {"template_args": {"enable_thinking": True}}])
def test_thinking_on_trains_an_empty_thought(options):
    kit = Kit("qwen3_5_nothink", **options)
    [turn] = kit.turns(PLAIN)
    assert (turn.thinking, kit.target(turn)) == (True, "\n</think>\n\nA<|im_end|>")


@pytest.mark.parametrize("options", [{"thinking": "off"}, {"template_args": {"enable_thinking": False}}])
def test_thinking_off_does_not_discard_reasoning(options):
    kit = Kit(QWEN, **options)
    assert kit.targets(PLAIN) == ["A<|im_end|>"]
    with pytest.raises(BadRow, match="has reasoning"):
        kit.turns(THOUGHT)
    assert kit.targets(THOUGHT, None, {"enable_thinking": True}) == ["R\n</think>\n\nA<|im_end|>"]


def test_reasoning_after_a_prompt_that_closes_the_thought_is_refused():
    with pytest.raises(BadRow, match="closes the think tag"):
        Kit("smollm3").turns([system("/no_think"), *THOUGHT])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"thinking": "on", "template_args": {"enable_thinking": False}}, "contradicts"),
        ({"template_args": {"enable_thinkng": True}}, "Did you mean 'enable_thinking'"),
        ({"template_args": {"enable_thinking": "no"}}, "use True or False"),
        ({"renderer": "role_colon", "chat_template": "x"}, "uses no template"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(UserError, match=cause):
        Kit(QWEN, **options)


def test_template_arguments_reach_the_context_and_the_exported_template():
    kit = Kit("gptoss", template_args={"reasoning_effort": "high", "model_identity": 'It\'s "Bo".\n'})
    context = kit.context(*kit.turns(PLAIN))
    assert "Reasoning: high" in context
    assert "Reasoning: low" in kit.context(*kit.turns(PLAIN, None, {"reasoning_effort": "low"}))
    served = kit.tokenizer.apply_chat_template(
        PLAIN[:1], chat_template=kit.renderer.template, add_generation_prompt=True, tokenize=False
    )
    assert served == context


def test_a_template_replaces_the_models():
    kit = Kit(QWEN, chat_template=TEMPLATES["smollm2"])
    assert "named SmolLM" in kit.context(*kit.turns(PLAIN))
    assert kit.renderer.template == TEMPLATES["smollm2"]


def test_the_date_is_fixed():
    kit = Kit("smollm3", date="2020-02-03")
    assert "03 February 2020" in kit.context(*kit.turns(PLAIN))
    assert kit.renderer.uses_date
    assert not Kit(QWEN).renderer.uses_date


def test_a_key_that_the_template_ignores_is_reported(caplog):
    Kit(QWEN).turns([user("Q") | {"annotator_mood": "calm"}, reply("A")])
    assert "annotator_mood" in caplog.text


@pytest.mark.parametrize("bos", [BOS, None])
def test_role_colon(bos):
    kit = Kit(byte_tokenizer(None, bos_token=bos), renderer="role_colon")
    messages = CHATS["plain"][0]
    turns = kit.turns(messages)
    [sample] = merge_turns(turns)
    assert kit.tokenizer.decode(sample.tokens) == (bos or "") + (
        "System: Be brief.\n\nUser: One?\n\nAssistant: First.\n\nUser: Two?\n\nAssistant: Second.\n\nUser:"
    )
    assert kit.target(sample) == " First.\n\nUser: Second.\n\nUser:"
    assert (kit.renderer.stop_strings, kit.renderer.stop_token_ids) == (["\n\nUser:"], [])
    served = kit.tokenizer.apply_chat_template(
        messages[:-1], chat_template=kit.renderer.template, add_generation_prompt=True, tokenize=False
    )
    assert served == kit.context(turns[1])
    assert kit.targets(THOUGHT) == [" <think>\nR\n</think>\n\nA\n\nUser:"]


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (CHATS["call"], "tool_calls"),
        ((PLAIN, TOOLS), "`tools`"),
        (([user("Q"), reply("A\n\nUser: B")],), "early"),
    ],
)
def test_role_colon_refusals(chat, cause):
    with pytest.raises(BadRow, match=cause):
        Kit(QWEN, renderer="role_colon").turns(*chat)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_documents_have_one_eos_and_the_tokenizers_bos(adds_bos):
    kit = Kit(byte_tokenizer(None, add_bos_token=adds_bos), renderer="role_colon")
    bare, marked = kit.renderer.text(["Some text.", f"{BOS}Some text.{EOS}"])
    assert bare.dtype == np.int32
    assert kit.tokenizer.decode(bare) == BOS * adds_bos + f"Some text.{EOS}"
    assert kit.tokenizer.decode(marked) == f"{BOS}Some text.{EOS}"


def test_turns_merge_only_into_a_turn_that_starts_with_their_tokens():
    def turn(tokens, start):
        return Turn(np.array(tokens, np.int32), np.arange(len(tokens)) >= start, False)

    turns = [turn([1, 2], 1), turn([1, 3, 4], 2), turn([1, 2, 5, 6], 3), turn([1, 2, 5, 6], 3)]
    merged = [(sample.tokens.tolist(), np.flatnonzero(sample.trained).tolist()) for sample in merge_turns(turns)]
    assert merged == [([1, 3, 4], [2]), ([1, 2, 5, 6], [1, 3]), ([1, 2, 5, 6], [3])]
    assert turns[2].trained.sum() == 1
