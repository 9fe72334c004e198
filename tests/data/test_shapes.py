"""Every shape of row, against the same conversation in OpenAI's shape."""

import json

import pytest

from tests import tiny
from tests.data.helpers import chat, tokens
from trainer.errors import UserError

SYSTEM = {"role": "system", "content": "Be brief."}
FULL = {"messages": [SYSTEM, *chat("Hi", "Hello", "Sum\n\n1 2", "3")["messages"]]}
ONE = chat("Q", "A")
THOUGHT = {"messages": [ONE["messages"][0], {"role": "assistant", "content": "A", "reasoning_content": "R"}]}
TOOL = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}
CALLS = [{"name": "add", "arguments": {"x": 1}}, {"name": "add", "arguments": {"x": 2}}]
AGENT = {
    "messages": [
        {"role": "user", "content": "Q"},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "R",
            "tool_calls": [{"type": "function", "function": call} for call in CALLS],
        },
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "A"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **columns}


SHARED = [("human", "Hi"), ("gpt", "Hello"), ("human", "Sum\n\n1 2"), ("gpt", "3")]
CALL_TURN = ("function_call", f"<think>R</think>{json.dumps(CALLS)}")
ALPACA = {"instruction": "Sum", "input": "1 2", "output": "3"}
SAME = {
    "sharegpt": (sharegpt(("system", "Be brief."), *SHARED), FULL, {}),
    "sharegpt system column": (sharegpt(*SHARED, system="Be brief.", tools="[]"), FULL, {}),
    "sharegpt tools": (
        sharegpt(("human", "Q"), CALL_TURN, ("observation", "3"), ("gpt", "A"), tools=json.dumps([TOOL])),
        AGENT,
        {},
    ),
    "alpaca": (ALPACA | {"system": "Be brief.", "history": [["Hi", "Hello"]]}, FULL, {}),
    "alpaca with empty parts": ({"instruction": "Q", "input": "", "output": "A", "history": []}, ONE, {}),
    "prompt and completion": ({"prompt": "Q", "completion": "A"}, ONE, {}),
    "as lists": ({"prompt": ONE["messages"][:1], "completion": ONE["messages"][1:]}, ONE, {}),
    "question and answer": ({"id": 7, "question": "Q", "answer": "A", "images": []}, ONE, {}),
    "instruction and question": ({"question": "2", "instruction": "1", "answer": "A"}, chat("1\n\n2", "A"), {}),
    "wanted": ({"prompt": "Q", "completion": "A", "label": True, "weight": 1}, ONE, {}),
    "messages and response": (chat("Q", response="A"), ONE, {"completion": "response"}),
    "input and output": ({"input": "Q", "output": "A"}, ONE, {}),
    "messages beside notes": (ONE | {"prompt": "x", "answer": "y", "reasoning": "z", "text": "t"}, ONE, {}),
    "reasoning column": ({"question": "Q", "reasoning": "R", "answer": "A"}, THOUGHT, {}),
    "mapped": (
        {"Frage": "Q", "cot": "R", "Antwort": "A", "answer": "no", "messages": "no"},
        THOUGHT,
        {"prompt": "Frage", "reasoning": "cot", "completion": "antwort"},
    ),
    "mapped messages": (
        {"dialog": ONE["messages"], "cot": "R"},
        THOUGHT,
        {"messages": "dialog", "reasoning": "cot"},
    ),
    "chosen answers": ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ONE, {"completion": "chosen"}),
    "chosen of sharegpt": (
        sharegpt(("human", "Q"), chosen={"from": "gpt", "value": "A"}, rejected={"from": "gpt", "value": "B"}),
        ONE,
        {"completion": "chosen"},
    ),
    "chosen conversation": (
        {"prompt": "Q", "chosen": ONE["messages"], "rejected": chat("Q", "B")["messages"]},
        ONE,
        {"completion": "chosen"},
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_every_shape_gives_the_tokens_of_its_messages(load, name):
    row, messages, columns = SAME[name]
    assert tokens(load([row], columns=columns).train) == tokens(load([messages]).train)


def test_options_reach_the_renderer(load, write, decode):
    def trained(**data):
        samples = load([FULL], **data).train[0].samples
        return "".join(decode(sample.tokens[sample.trained]) for sample in samples)

    assert trained() == "Hello<|im_end|>3<|im_end|>"
    assert trained(train_on="last") == "3<|im_end|>"
    assert "Be brief." in trained(train_on="all")
    assert trained(renderer="role_colon", train_on="last") == " 3\n\nUser:"
    template = write("{{ greeting }}" + tiny.template("qwen2_5"), "t.jinja")
    for row, data in [
        (ONE, {"template_args": {"greeting": "Ho"}}),
        (ONE | {"chat_template_kwargs": {"greeting": "Ho"}}, {}),
    ]:
        assert decode(load([row], chat_template=template, **data).train[0].samples[0].tokens).startswith("Ho")


def test_long_text_is_split_and_each_token_is_a_target_once(load, decode):
    text = "".join(f"{i} " for i in range(100))
    pieces = [record.samples[0] for record in load([{"text": text}], max_length=64).train]
    assert max(len(piece.tokens) for piece in pieces) == 64
    assert "".join(decode(piece.tokens[piece.trained]) for piece in pieces) == text[1:] + "<|im_end|>"


def test_pretokenized_rows(load):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [5, 6, 7]},
        {"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0], "completion_mask": [0, 0, 0, 1, 1]},
        {"input_ids": [5, 6, 7], "labels": None, "loss_mask": [0, 0, 1]},
    ]
    assert tokens(load(rows).train) == [
        [([5, 6, 7, 8], [False, False, True, True])],
        [([5, 6, 7], [False, True, True])],
        [([5, 6, 7], [False, False, True])],
        [([5, 6, 7], [False, False, True])],
    ]


def test_answers_inside_a_prompt_are_not_trained(load, decode):
    *prompt, answer = chat("Hi", "Hello", "Q", "A")["messages"]

    def trained(completion, **data):
        (record,) = load([{"system": "S", "prompt": prompt, "completion": completion}], **data).train
        return "".join(decode(sample.tokens[sample.trained]) for sample in record.samples)

    assert trained("A") == trained([answer]) == trained([*prompt, answer]) == "A<|im_end|>"
    assert trained([answer, *chat("P", "B")["messages"]]) == "A<|im_end|>B<|im_end|>"
    assert "Hello" in trained("A", train_on="all")


REFUSED = [
    ({"input_ids": [1, 2], "labels": None}, "labels column is empty"),
    ({"input_ids": [1, 2], "target_mask": [0, 1]}, "'target_mask' would be lost"),
    ({"prompt": "Be brief.", "question": "Q", "answer": "A"}, "could be the prompt"),
    (ONE | {"weight": 0}, "'weight' is 0"),
    (ONE | {"weight": 0.0}, "'weight' is 0"),
    ({"prompt": "Q", "completion": "A", "label": False}, "unwanted answer"),
    (chat("Hi", "Hello", "Q", response="A"), "data.columns.completion=response"),
    ({"prompt": "Q", "completion": None, "text": "note"}, "completion column is empty"),
    (chat("Q", " "), "message 2 is an empty answer"),
    ({"input_ids": [1, tiny.VOCAB]}, "token id 272 is outside the model's vocabulary"),
    ({"input_ids": [1, -3]}, "token id -3 is outside"),
    ({"input_ids": [1, 2.5]}, "whole numbers"),
    ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift"),
    ({"input_ids": [1, 2, 3], "labels": [1, 2]}, "labels has 2 entries"),
    ({"input_ids": [1, 2], "labels": [1, -100]}, "no token after the first"),
    (ONE | {"images": ["cat.png"]}, "'images' holds images"),
    (chat([{"type": "input_audio", "input_audio": {}}], "A"), "input_audio"),
    ({"problem": "Q", "solution": "S", "answer": "A"}, "'solution', 'answer' could be the completion"),
    ({"prompt": "Q", "completion": " "}, "completion column is empty"),
    ({"prompt": "Q", "completion": float("nan")}, "should be text"),
    ({"prompt": "Q", "completion": ["A"]}, "list of messages"),
    ({"prompt": "Q", "completion": None}, "completion column is empty"),
    (chat(*["A"] * 4002), "limit of 4,000 messages"),
    (chat(*["A" * 2001] * 1000), "messages times its characters"),
    ({"messages": [1]}, "list of messages"),
    ({"messages": "Hi"}, "not valid JSON"),
    (FULL | {"system": "Be long."}, "system column and the system message differ"),
    (sharegpt(("human", "Q"), ("function_call", "add(1)")), "not valid JSON"),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "objective=dpo"),
]


@pytest.mark.parametrize(("row", "cause"), REFUSED)
def test_a_bad_row_is_named_with_its_line_and_cause(load, row, cause):
    with pytest.raises(UserError, match=f"1 of the 2 rows.*\n.*data.jsonl:2: .*{cause}"):
        load([ONE, row])


def test_a_mapped_column_that_is_missing_is_named(load):
    with pytest.raises(UserError, match=r"data.columns.prompt=q is not among the columns 'messages'"):
        load([ONE], columns={"prompt": "q"})
    with pytest.raises(UserError, match=r"data.columns.reasoning=cto is used by no row.*'cot'"):
        load([ONE | {"cot": "R"}], columns={"reasoning": "cto"})


def test_only_some_rows_need_a_mapped_optional_column(load):
    rows = [ONE | {"cot": "R"}, ONE | {"cot": None}, ONE]
    assert tokens(load(rows, columns={"reasoning": "cot"}).train) == tokens(load([THOUGHT, ONE, ONE]).train)


def test_the_models_context_bounds_text_and_is_reported_for_chats(load, tiny_model):
    short, rows = tiny_model("llama_dynamic"), [{"text": "word " * 20}]  # 16 positions, scaled by 2
    assert load(rows, model=short).summary["longest"] == 32
    assert load(rows, model=short, legacy_reading=True).summary["longest"] == 16
    lines = load([{"prompt": "word " * 20, "completion": "A"}], model=short).describe()
    assert any("model's context of 32 tokens" in line for line in lines)


def test_unused_columns_are_reported(load):
    assert "Columns not used: 'cot'." in load([{"question": "Q", "cot": "R", "answer": "A"}]).describe()


CONTEXT = chat("Hi", "Hello", "Q")["messages"]
GOOD, POOR = ([{"role": "assistant", "content": text}] for text in ("Good", "Poor"))
PAIRS = {
    "openai": {"input": {"messages": CONTEXT}, "preferred_output": GOOD, "non_preferred_output": POOR},
    "prompt": {"prompt": CONTEXT, "chosen": GOOD, "rejected": POOR},
    "messages": {"messages": CONTEXT, "chosen": "Good", "rejected": "Poor"},
    "whole": {
        "prompt": "Q",
        "messages": CONTEXT + GOOD,
        "chosen": CONTEXT + GOOD,
        "rejected": CONTEXT + POOR,
    },
    "alpaca": {"instruction": "Q", "history": [["Hi", "Hello"]], "chosen": "Good", "rejected": "Poor"},
    "sharegpt": sharegpt(
        *SHARED[:2],
        ("human", "Q"),
        chosen={"from": "gpt", "value": "Good"},
        rejected={"from": "gpt", "value": "Poor"},
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_is_two_samples_trained_on_their_final_answers(load, decode, name):
    (record,) = load([PAIRS[name]], objective="dpo").train
    assert [decode(s.tokens[s.trained]) for s in record.samples] == ["Good<|im_end|>", "Poor<|im_end|>"]
    alone = load([{"messages": CONTEXT + GOOD}, {"messages": CONTEXT + POOR}], train_on="last").train
    assert tokens([record]) == [[sample for (sample,) in tokens(alone)]]


def test_a_pair_with_an_over_long_side_is_dropped_whole(load):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": rejected} for rejected in ("B" * 100, "A")]
    corpus = load(rows, objective="dpo", max_length=64, max_dropped_fraction=1)
    assert [(record.origin[-1], len(record.samples)) for record in corpus.train] == [("2", 2)]
    assert corpus.summary["rejected_records"] == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ONE, "needs preference pairs"),
        ({"prompt": "Q", "chosen": "A"}, "rejected column is empty"),
        ({"chosen": ONE["messages"], "rejected": chat("P", "B")["messages"]}, "differ before"),
        ({"chosen": CONTEXT, "rejected": CONTEXT}, "assistant"),
    ],
)
def test_what_is_no_pair_is_refused_under_dpo(load, row, cause):
    with pytest.raises(UserError, match=cause):
        load([row], objective="dpo")
