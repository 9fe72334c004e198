"""Every original template in the trl package, against Transformers' own rendering of it."""

import json

import pytest

from tests.render.kit import CHATS, DEEPSEEK_END, EOS, TEMPLATES, Kit, byte_tokenizer, reply, user
from trainer.data.chat import BadRow
from trainer.errors import UserError

TOOL_CHATS = ("call", "parallel", "text_call", "reasoning_call", "everything")
NO_CALLS = dict.fromkeys(TOOL_CHATS, "drops its tool_calls")
CALL_ALONE = {"text_call": "its content", "reasoning_call": "its reasoning", "everything": "its reasoning"}
IM_END = ["<|im_end|>"]
# name -> (stop tokens, default thinking mode, the chats that it cannot express and why)
FAMILIES = {
    "qwen2_5": (IM_END, None, {}),
    "qwen3": (IM_END, True, {}),
    "qwen3_5_think": (IM_END, True, {}),
    "qwen3_5_nothink": (IM_END, False, {}),
    "llama3_1": (["<|eot_id|>"], None, {"parallel": "single tool-calls", **CALL_ALONE}),
    "gemma3": (["<end_of_turn>"], None, NO_CALLS),
    "mistral": ([EOS], None, NO_CALLS),
    "mistral_7b_v0_3": ([EOS], None, CALL_ALONE),
    "mistral_nemo": ([EOS], None, CALL_ALONE),
    "deepseek_r1_distill": ([DEEPSEEK_END], None, NO_CALLS),
    "deepseek_r1_distill_v2": ([DEEPSEEK_END], None, NO_CALLS),
    "gptoss": (
        ["<|return|>", "<|call|>"],
        None,
        {"parallel": "some of its tool_calls", "everything": "both content and thinking"},
    ),
    "smollm2": (IM_END, None, NO_CALLS),
    "smollm3": (IM_END, True, NO_CALLS),
    "glm4_7": (["<|user|>", "<|observation|>"], True, {}),
    "llama3_1_v2": (["<|eot_id|>"], None, NO_CALLS),
    "mistral_medium_3_5": ([EOS], False, {}),
}


def mode_arguments(name, thinking):
    if name.startswith("mistral_medium"):
        return {"reasoning_effort": "high" if thinking else "none"}
    return {"thinking" if name in ("deepseekv3_v5", "deepseekv3_v6") else "enable_thinking": thinking}


def check(name, kit, messages, tools):
    """The context is the generation prompt; the target is the whole turn, and ends in a stop token."""
    turns = kit.turns(messages, tools)
    indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    if name.startswith(("idefics", "llava")) or name == "smolvlm":  # these read only content parts
        served = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    else:
        served = messages
    for index, turn in zip(indices, turns, strict=True):
        message = messages[index]
        assert turn.thinking == ("reasoning_content" in message)
        prompt = kit.tokenizer.apply_chat_template(
            served[:index], tools=tools, add_generation_prompt=True, **mode_arguments(name, turn.thinking)
        )["input_ids"]
        assert turn.tokens[: len(prompt)].tolist() == prompt
        assert turn.trained.tolist() == [False] * len(prompt) + [True] * (len(turn.tokens) - len(prompt))
        functions = [call["function"] for call in message.get("tool_calls", [])]
        said = [message.get("reasoning_content"), message["content"]]
        said += [value for function in functions for value in function["arguments"].values()]
        target = kit.target(turn)
        assert all(function["name"] in target for function in functions), target
        assert all(target.count(text) == 1 for text in said if text), target
        stops = [at for at, token in enumerate(turn.tokens[turn.trained]) if token in kit.renderer.stop_token_ids]
        assert stops == [turn.trained.sum() - 1], target


@pytest.mark.parametrize("name", FAMILIES)
def test_main_families(name):
    stops, default_thinking, refused = FAMILIES[name]
    kit = Kit(name)
    assert kit.tokenizer.convert_ids_to_tokens(kit.renderer.stop_token_ids) == stops
    assert kit.renderer.default_thinking is default_thinking
    for kind, chat in CHATS.items():
        if kind in refused:
            with pytest.raises(BadRow, match=rf"message \d \(assistant with .*tool_calls\).*{refused[kind]}"):
                kit.turns(*chat)
        else:
            check(name, kit, *chat)


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - FAMILIES.keys()))
def test_other_templates_render_whole_or_name_what_they_cannot(name):
    kit = Kit(name)
    for kind, chat in CHATS.items():
        try:
            check(name, kit, *chat)
        except BadRow as refusal:
            assert kind in TOOL_CHATS or (kind == "plain" and name in ("gemma", "mistral_v3"))
            assert any(field in str(refusal) for field in ("tool_calls", "`tools`", "system", "reasoning"))


@pytest.mark.parametrize(
    ("name", "with_reasoning", "without"),
    [
        ("qwen2_5", "<think>\nR\n</think>\n\nA<|im_end|>", "A<|im_end|>"),
        ("qwen3", "<think>\nR\n</think>\n\nA<|im_end|>", "A<|im_end|>"),
        ("qwen3_5_think", "R\n</think>\n\nA<|im_end|>", "A<|im_end|>"),
        ("deepseek_r1_distill", f"R\n</think>\n\nA{DEEPSEEK_END}", f"\n</think>\n\nA{DEEPSEEK_END}"),
        ("deepseek_r1_distill_v2", f"<think>\nR\n</think>\n\nA{DEEPSEEK_END}", f"A{DEEPSEEK_END}"),
        ("deepseekv3_v5", f"R</think>A{DEEPSEEK_END}", f"A{DEEPSEEK_END}"),
        ("mistral_7b_v0_3", " <think>\nR\n</think>\n\nA</s>", " A</s>"),
        ("gemma4_v10", "<|channel>thought\nR\n<channel|>A<turn|>", "A<turn|>"),
        ("glm4_7", "R</think>A<|user|>", "A<|user|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
            "<|channel|>final<|message|>A<|return|>",
        ),
    ],
)
def test_exact_targets(name, with_reasoning, without):
    assert Kit(name).targets([user("Q"), reply("A", "R"), user("Q"), reply("A")]) == [with_reasoning, without]


def test_the_generation_config_picks_among_closing_tokens():
    tokenizer = byte_tokenizer(TEMPLATES["phi3"].replace("eos_token", "'<|extra|>'"))
    kit = Kit(tokenizer, eos_ids=[tokenizer.convert_tokens_to_ids("<|end|>")])
    assert kit.targets([user("Q"), reply("A")]) == ["A<|end|>"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "role_colon.*data.chat_template"),
        ("{% for m in messages %}", "not valid Jinja: line 1"),
        ("templates/chatml.jinja", "cannot render a question and its answer.*templates/chatml.jinja"),
        ("{% for m in messages %}{{ m.content }}\n###\n{% endfor %}", "could not learn to stop"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.__class__.__name__.upper() }}", "unsafe"),
        ("{{ '{0.__class__.__name__}'.format('') }}", "unsafe"),
        ("{{ ('{0.__class__.__name__}' | attr('format'))('') }}", "unsafe"),
    ],
)
def test_unusable_templates(template, cause):
    with pytest.raises(UserError, match=cause):
        Kit(byte_tokenizer(template))


def test_named_templates_are_picked_by_tools():
    tokenizer = byte_tokenizer(TEMPLATES["qwen2_5"])
    tokenizer.chat_template = {"default": TEMPLATES["smollm2"], "tool_use": TEMPLATES["qwen2_5"]}
    kit = Kit(tokenizer)
    for kind in ("plain", "reasoning", "call"):
        check("named", kit, *CHATS[kind])


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_reasoning_has_one_form_under_a_template_with_a_thought_channel(name):
    kit = Kit(name)
    targets = kit.targets(*CHATS["reasoning"]) + kit.targets(*CHATS["reasoning_call"])
    assert [target for target in targets if "<think>" in target or "\n<channel|>" not in target] == []


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used(tmp_path, file):
    stored = json.dumps({"chat_template": TEMPLATES["qwen2_5"]})
    (tmp_path / file).write_text(stored)
    tokenizer = byte_tokenizer(TEMPLATES["qwen2_5"])
    tokenizer.chat_template, tokenizer.name_or_path = None, str(tmp_path)
    assert (
        Kit(tokenizer).renderer.template == Kit("qwen3", chat_template=stored).renderer.template == TEMPLATES["qwen2_5"]
    )
    (tmp_path / file).write_text(stored[:-9])
    with pytest.raises(UserError, match=f"{file} is not a JSON object"):
        Kit(tokenizer)


def test_named_templates_without_a_default_are_listed():
    tokenizer = byte_tokenizer(TEMPLATES["qwen2_5"])
    tokenizer.chat_template = {"rag": TEMPLATES["qwen2_5"]}
    with pytest.raises(UserError, match=r"\('rag'\) is called 'default'"):
        Kit(tokenizer)
