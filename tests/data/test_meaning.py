"""A row is read as what it is, or refused: published layouts, written calls, and columns that are not read."""

import csv
import io
import json
import re

import pytest

from tests import tiny
from tests.data.helpers import chat, tokens
from tests.render.kit import reply, system, user
from trainer.config import load_config
from trainer.errors import UserError

ONE = chat("Q", "A")
EXCHANGE = {"prompt": "Q", "completion": "A"}
PORT = {"port": {"type": "string"}}
TIDE = {"name": "tide", "description": "Height.", "parameters": {"type": "object", "properties": PORT}}
TOOLS = [{"type": "function", "function": TIDE}]
CALL = {"name": "tide", "arguments": {"port": "Skarn"}}
TAGGED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n"
CALLED = {"messages": [user("Q"), reply("", calls=[CALL])], "tools": TOOLS}
RESULT = {"role": "tool", "content": '{"m": 2}'}
WRAPPED = f"<tool_response>\n{RESULT['content']}\n</tool_response>\n"
HERMES = (
    "Keep a log. You have functions within <tools> </tools> tags.\n"
    f"<tools>\n{json.dumps(TOOLS)}\n</tools>\n"
    'Put each call in <tool_call> </tool_call> tags:\n<tool_call>\n{"name": <name>}\n</tool_call>\n'
)
AGENT = {
    "messages": [system("Keep a log."), user("Q"), reply("So.", calls=[CALL] * 2), RESULT, RESULT, reply("A")],
    "tools": TOOLS,
}
NEMOTRON = {"input": [user("Q")], "category": "math", "used_in_training": "Nano", "system_prompt": "S"}


def hermes(role="tool", prompt=HERMES, **columns):
    turns = [("system", prompt), ("human", "Q"), ("gpt", f"So.\n{TAGGED * 2}"), (role, WRAPPED * 2), ("gpt", "A")]
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **columns}


def smoltalk(*messages, **arguments):
    usual = {"custom_instructions": "", "enable_thinking": False, "python_tools": [], "xml_tools": []}
    return {"messages": list(messages), "chat_template_kwargs": usual | arguments, "source": "x"}


def table(*rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def text(corpus, decode):
    return decode(corpus.train[-1].samples[-1].tokens)


SMOLTALK = smoltalk(user("Q"), reply(TAGGED), custom_instructions="S", xml_tools=[json.dumps(TOOLS[0])])
SAME = {
    "flag off": (NEMOTRON | {"output": "A", "reasoning": "off"}, ONE | {"system": "S"}),
    "flag on": (
        NEMOTRON | {"output": "<think>R</think>A", "reasoning": "on"},
        {"messages": [system("S"), user("Q"), reply("A", "R")]},
    ),
    "boolean flag": (EXCHANGE | {"thinking": False}, ONE),
    "a message's flag": ({"messages": [user("Q"), reply("A", thinking=False)]}, ONE),
    "answers inside an input": (
        {"input": chat("Hi", "Ho", "Q")["messages"], "output": "A"},
        {"messages": [user("Hi"), reply("Ho", weight=0), user("Q"), reply("A")]},
    ),
    "smoltalk2": (SMOLTALK, CALLED | {"system": "S"}),
    "smoltalk2 with a list in one item": (smoltalk(user("Q"), reply(TAGGED), xml_tools=[json.dumps(TOOLS)]), CALLED),
    "smoltalk2 with lines of Python": (
        smoltalk(user("Q"), reply(TAGGED), xml_tools=[f"{TOOLS[0]}\n{TOOLS[0]}\n"]),
        CALLED | {"tools": TOOLS * 2},
    ),
    "smoltalk2 without tools": (smoltalk(user("Q"), reply("A")), ONE),
    "hermes": (hermes(tools=json.dumps(TOOLS)), AGENT),
    "hermes with results from the user": (hermes("human", tools=TOOLS), AGENT),
    "xlam": ({"id": 0, "query": "Q", "answers": json.dumps([CALL]), "tools": json.dumps([TIDE])}, CALLED),
    "calls as a list": ({"prompt": "Q", "completion": [CALL], "tools": TOOLS}, CALLED),
    "one call as text": (chat("Q", json.dumps(CALL), tools=TOOLS), CALLED),
    "transcript": (
        {"prompt": "### Human: Hi### Assistant: Ho### Human: Q### Assistant:", "completion": " A"},
        {"prompt": chat("Hi", "Ho", "Q")["messages"], "completion": "A"},
    ),
    "a transcript as the answer": (
        {"prompt": "Q", "completion": "User: a\nAssistant: b"},
        chat("Q", "User: a\nAssistant: b"),
    ),
    "lists as text": ({"prompt": repr([user("Q")]), "completion": repr([reply("A")])}, ONE),
    "parts in a repeated prompt": (
        {"prompt": [user([{"type": "text", "text": "Q"}])], "completion": ONE["messages"]},
        ONE,
    ),
    "closing tag alone": (chat("Q", "So 4. </think>\n\nA"), {"messages": [user("Q"), reply("A", "So 4.")]}),
    "metadata": (
        ONE | {"id": 1, "source": "s", "category": "c", "score": 0, "system_fingerprint": "f", "topic_label": "t"},
        ONE,
    ),
    "good verdicts": (EXCHANGE | {"label": 1, "reward": 0.5, "is_correct": True, "weight": 1.0}, ONE),
    "numbers in any spelling": (EXCHANGE | {"label": "1.00E+00", "weight": "1.00"}, ONE),
    "pandas' empty cells": (EXCHANGE | dict.fromkeys(["input", "system", "label"], float("nan")), ONE),
    "flags, counts and ids": (ONE | {"custom_instruction": True, "tool_calls": 0, "user": "u-1", "cot": "math"}, ONE),
    "alpaca's text": (EXCHANGE | {"text": "### Instruction:\nQ\n\n### Response:\nA"}, ONE),
    "tags in a prompt": ({"prompt": "<p>Which\nmodel", "completion": "A"}, chat("<p>Which\nmodel", "A")),
    "repeats": (ONE | {"instruction": "Q", "response": "A", "context": "", "tool_calls": []}, ONE),
}


@pytest.mark.parametrize("name", SAME)
def test_a_row_gives_the_tokens_of_what_it_means(load, name):
    first, second = tokens(load(list(SAME[name])).train)
    assert first == second


def test_transcripts_are_split_into_turns(load):
    start = "\n\nHuman: Hi\n\nAssistant: Ho\nUser: still me\n\nHuman: Q\n\nAssistant:"
    whole = {"chosen": f"{start} A", "rejected": f"{start} B"}
    clean = {"prompt": chat("Hi", "Ho\nUser: still me", "Q")["messages"], "chosen": "A", "rejected": "B"}
    rows = [clean, whole, whole | {"prompt": start}, {"prompt": start, "chosen": " A", "rejected": " B"}]
    expected, *others = tokens(load(rows, objective="dpo").train)
    assert others == [expected] * 3
    assert tokens(load([whole], columns={"completion": "chosen"}, train_on="last").train) == [expected[:1]]


def test_a_template_that_reads_the_arguments_gets_them(load, write, decode):
    shown = text(load([SMOLTALK], chat_template=write(tiny.template("smollm3"), "t.jinja")), decode)
    assert "Instructions\n\nS\n" in shown
    assert shown.count(json.dumps(TOOLS[0])) == shown.count(TAGGED) == 1


def test_bare_parameters_are_wrapped_only_for_a_template_that_would_lose_them(load, write, decode):
    bare = CALLED | {"tools": [TIDE | {"parameters": PORT}]}
    assert f'"parameters": {json.dumps(PORT)}' in text(load([bare]), decode)
    source = tiny.template("qwen2_5").replace(
        "tool | tojson", "[tool.function.name, tool.function.parameters.properties]"
    )
    first, second = tokens(load([bare, CALLED], chat_template=write(source, "t.jinja")).train)
    assert first == second


def test_the_shipped_reasoning_set_needs_no_thinking_switch(load, write):
    template = write(tiny.template("qwen2_5"), "t.jinja")
    row = smoltalk(user("Q"), reply("<think>R</think>A"), custom_instructions="S", enable_thinking=True)
    first, second = tokens(load([row, chat("Q", "<think>R</think>A", system="S")], chat_template=template).train)
    assert first == second


def test_a_prompt_that_defines_its_own_tools_keeps_its_form(load, decode):
    corpus = load([hermes()])
    shown = text(corpus, decode)
    assert HERMES.strip() in shown
    assert TAGGED + TAGGED.strip() in shown
    assert shown.count("<tool_response>") == 2


def test_a_call_in_the_templates_own_form_stays(load):
    own = "<tool_call>\n<function=tide>\n<parameter=port>\nSkarn\n</parameter>\n</function>\n</tool_call>"
    first, second = tokens(load([chat("Q", own, tools=TOOLS), CALLED]).train)
    assert first == second


def test_a_call_to_an_undefined_tool_is_reported(load):
    other = CALLED | {"tools": [TIDE | {"name": "wind"}]}
    lines = load([CALLED, other, CALLED | {"tools": None}]).describe()
    assert any(line.startswith("2 rows call a tool that they do not define, such as 'tide'.") for line in lines)
    assert load([CALLED, hermes()]).summary["undefined_tool_rows"] == 0
    assert load([chat("Q", TAGGED)]).summary["undefined_tools"] == ["tide"]


STAFF = json.dumps(chat("Ann", "Bob")["messages"])
TABLES = {
    "pandas.csv": (table(["", "prompt", "completion"], [0, [user("Q")], [reply("A")]]), ONE),
    "numpy.csv": (table(["messages"], [f"[{user('Q')}\n {reply('A')}]"]), ONE),
    "tools.csv": (table(CALLED, CALLED.values()), CALLED),
    "json.csv": (table(EXCHANGE, ["Name Ann's chat", STAFF]), chat("Name Ann's chat", STAFF)),
    "roles.csv": (table(EXCHANGE, ["Q", '[{"role": "admin"}]']), chat("Q", '[{"role": "admin"}]')),
    "whole.csv": (table(EXCHANGE, ["Ann", STAFF]), chat("Ann", "Bob")),
    "code.tsv": (table(EXCHANGE, ["Q", "if a:\n\tb"], delimiter="\t"), chat("Q", "if a:\n\tb")),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_tables_cells(load, write, name):
    content, row = TABLES[name]
    assert tokens(load(write(content, name)).train) == tokens(load([row]).train)


STRAY = 'prompt\tcompletion\nOpen\t"To be\nSecond\ttwo\nLong?\t5"\nLast\tok\n'


def test_a_stray_quote_swallows_no_rows(load, write):
    with pytest.raises(UserError, match=r"a\.tsv:2: a cell opens a quote"):
        load(write(STRAY, "a.tsv"))
    with pytest.raises(UserError, match="a cell opens a quote"):
        load(write("system\t" + STRAY.replace("\n", "\n\t").removesuffix("\t"), "a.tsv"))
    assert len(load(write(STRAY.replace('"To be', '"""To be"'), "a.tsv")).train) == 4


# row, cause, and the row as it is trained once the advice to ignore is followed
REFUSED = [
    (EXCHANGE | {"label": 0}, "'label' is 0, which marks an unwanted answer", ONE),
    (EXCHANGE | {"Label": "Bad", "reward": -1}, "'Label' is bad", ONE),
    (ONE | {"kto_tag": False}, "unwanted answer", ONE),
    (ONE | {"reward": 0.0}, "unwanted answer", ONE),
    (ONE | {"loss_weight": 0.5}, "holds a weight", ONE),
    (ONE | {"system_message": "S"}, "data.columns.system=system_message", ONE),
    (ONE | {"available_tools": TOOLS}, "data.columns.tools=available_tools", ONE),
    (ONE | {"rejected_response": "B"}, "holds an answer", ONE),
    (ONE | {"context": "C"}, "part of the prompt", ONE),
    (ONE | {"images": ["a.png"]}, "holds images", ONE),
    (EXCHANGE | {"corrected_answer": "B"}, "holds an answer", ONE),
    (EXCHANGE | {"choices": ["x", "y"]}, "part of the prompt", ONE),
    (EXCHANGE | {"reasoning": "high"}, "an effort", ONE),
    ({"messages": [user("Q"), reply("A", thinking="high")]}, "`thinking` is 'high'", ONE),
    (EXCHANGE | {"human_label": -1.0}, "'human_label' is -1", ONE),
    (EXCHANGE | {"train": False}, "'train' holds a weight", ONE),
    (EXCHANGE | {"generated_solution": "B"}, "'generated_solution' holds an answer", ONE),
    (EXCHANGE | {"revised_answer": "Q"}, "'revised_answer' holds an answer", ONE),
    (EXCHANGE | {"A": 12, "B": 14}, "'A' holds part of the prompt", ONE),
    (ONE | {"developer": "Be brief."}, "'developer' holds a system prompt", ONE),
    ({"text": "Hi", "role": "prompter"}, "holds a role", {"text": "Hi"}),
    ({"text": "Hi", "label": 1}, "data.columns.prompt=text data.columns.completion=label", {"text": "Hi"}),
    ({"messages": [user("Q"), reply("A", label=0)]}, "`label` of message 2 is 0", ONE),
    ({"messages": [user("Q"), reply("A", function_calls="f()")]}, "`function_calls` of message 2", ONE),
    ({"messages": [user("Q") | {"tools": TOOLS}, reply("A")]}, "`tools` of message 1", ONE),
    ({"messages": [user("Q"), reply("A", loss=False)]}, "`loss` would be lost", ONE),
    (smoltalk(user("Q"), reply("A"), python_tools=["f"]), "argument `python_tools`", ONE),
    (hermes(tools=[TIDE | {"name": "wind"}]), "<tools> are not those of the row", hermes()),
    ({"messages": [user("Q"), reply("A", channel="analysis")]}, "`channel` of message 2 holds a role", ONE),
    ({"question": "Q", "answers": {"text": ["A"]}}, "no known shape", None),
    (chat(None, "A"), "a user's message is null", None),
    (chat("Q", "Write </think> to end it."), "ambiguous", None),
    ({"prompt": "Q", "completion": "It is `</think>`."}, "ambiguous", None),
    ({"prompt": "Q", "completion": "So:\n```\n</think>\n```"}, "ambiguous", None),
    ({"prompt": "Q", "completion": json.loads(STAFF)}, "'prompt' is not in the row's conversation", None),
    ({"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "completion": "A"}, "template already", None),
    ({"prompt": "<s>Q<|im_start|>assistant\n<think>\n\n</think>\n\n", "completion": "A"}, "get a second one", None),
    ({"prompt": "<\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c>", "completion": "A"}, "in a chat template", None),
    (chat("Q", '[tide(port="Skarn")]', tools=TOOLS), "writes a call as text", None),
    (chat("Q", '<tool_call>{"name": </tool_call>', tools=TOOLS), "writes a call as text", None),
    (chat("Q", TAGGED + "Done.", tools=TOOLS), "text after a <tool_call>", None),
    (chat("Q", "[]", tools=TOOLS), "empty list of calls", None),
    (ONE | {"tools": [{"name": "tide", "input_schema": {}}]}, "`input_schema` of the tool tide", None),
]


@pytest.mark.parametrize(("row", "cause", "rest"), REFUSED, ids=[cause for _, cause, _ in REFUSED])
def test_what_would_change_a_rows_meaning_is_refused_with_advice_that_works(load, row, cause, rest):
    with pytest.raises(UserError, match=re.escape(cause)) as refusal:
        load([row])
    if rest:
        names = re.search(r"data\.columns\.ignore=\[(.*)\]", str(refusal.value))[1].split(",")
        first, second = tokens(load([row, rest], columns={"ignore": names}).train)
        assert first == second


THOUGHT = {"messages": [user("Q"), reply("A", "Add up.")]}
# row, and what it is once the advice to read its columns is followed
ADVISED = [
    (chat("Q", reasoning="Add up.", answer="A"), THOUGHT),
    (ONE | {"reasoning": "Add up."}, THOUGHT),
    (EXCHANGE | {"Complex_CoT": "Add up."}, THOUGHT),
    (EXCHANGE | {"text": "cat"}, chat("Q\n\ncat", "A")),
    (EXCHANGE | {"document": "An article."}, chat("Q\n\nAn article.", "A")),
    (EXCHANGE | {"user": "Who is it?"}, chat("Q\n\nWho is it?", "A")),
    (EXCHANGE | {"rejected_response": "B"}, {"prompt": "Q", "chosen": "A", "rejected": "B"}),
    (ONE | {"system_message": "S"}, ONE | {"system": "S"}),
]


@pytest.mark.parametrize(("row", "meant"), ADVISED, ids=[",".join(row) for row, _ in ADVISED])
def test_the_advice_to_read_a_column_loses_nothing(load, row, meant):
    columns, objective = {}, "sft"
    for _ in range(3):
        try:
            corpus = load([row], columns=columns, objective=objective)
        except UserError as error:
            columns |= re.findall(r"data\.columns\.(\w+)=(\w+)", str(error))
            objective = "dpo" if "objective=dpo" in str(error) else objective
    assert tokens(corpus.train) == tokens(load([meant], objective=objective).train)


@pytest.mark.parametrize("columns", [{"choices": ["x", "y"]}, {"input": "I", "passage": "P"}])
def test_no_advice_names_a_key_that_cannot_take_the_column(load, columns):
    with pytest.raises(UserError, match="write the row as `messages`"):
        load([EXCHANGE | columns])


def test_a_chosen_answer_is_no_label(load):
    row = {"prompt": "Q", "response": "A", "chosen": "B", "rejected": "C"}
    assert tokens(load([row], columns={"completion": "response"}).train) == tokens(load([ONE]).train)
    with pytest.raises(UserError, match="'chosen' is false"):
        load([row | {"chosen": False}], columns={"completion": "response"})


def test_a_pairs_messages_are_its_prompt(load):
    with pytest.raises(UserError, match="end in an answer already"):
        load([chat("Q", "A", chosen="A", rejected="B")], objective="dpo")
    with pytest.raises(UserError, match="'prompt' is not in the row's conversation"):
        load([chat("Hi", prompt="Other", chosen="A", rejected="B")], objective="dpo")


def test_a_column_is_ignored_by_name(load):
    row = EXCHANGE | {"Reasoning": "R"}
    assert tokens(load([row], columns={"ignore": "reasoning"}).train) == tokens(load([ONE]).train)
    with pytest.raises(UserError, match=r"data\.columns\.ignore=\[reasoning\]"):
        load([row], columns={"reasoning": "none"})
    with pytest.raises(UserError, match="names 'resoning', and no row has such a column"):
        load([row], columns={"ignore": ["resoning"]})
    entries = "[{path:a.csv,columns:{ignore:[x]}},{path:b.csv,columns:{text:t}}]"
    data = load_config([f"data.path={entries}", "data.columns.ignore=[y]", "data.columns.prompt=p"]).data
    found = [(source.columns.named, source.columns.ignore) for source in data.train_sources]
    assert found == [({"prompt": "p"}, ["y", "x"]), ({"text": "t"}, ["y"])]


def test_a_legacy_reading_has_the_tokens_that_a_stored_run_began_with(load, write, decode):
    rows = [NEMOTRON | {"output": "A", "reasoning": "off", "label": 0}, SMOLTALK]
    flagged, called = (decode(record.samples[0].tokens) for record in load(rows, legacy_reading=True).train)
    assert flagged.endswith("<think>\noff\n</think>\n\nA<|im_end|>")
    assert called.startswith("<|im_start|>user\nQ")
    assert len(load(write(STRAY, "a.tsv"), legacy_reading=True).train) == 2


def test_no_name_acts_on_the_terminal(load, write):
    corpus = load(write([ONE | {"\x1b[2Jnote": 1}], "\x1b]0;a\x07.jsonl"))
    record = corpus.train[0]
    assert record.source == r"\x1b]0;a\x07"
    assert record.origin.endswith(r"\x1b]0;a\x07.jsonl:1")
    assert all(line.isprintable() for line in corpus.describe())
