"""Containers, and files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.helpers import chat, jsonl, tokens
from trainer.data.read import files
from trainer.errors import UserError

PAIRS = [("Add 2, 3; then stop.", "5"), ('Say "héllo"\ntwice', "héllo\nhéllo"), ("Version?", "3.10")]
CHATS = [chat(*pair) for pair in PAIRS]
FLAT = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


SAVED = {
    "a.jsonl.gz": gzip.compress(jsonl(CHATS).encode()),
    "a.jsonl.bz2": bz2.compress(jsonl(CHATS).encode()),
    "a.jsonl.xz": lzma.compress(jsonl(CHATS).encode()),
    "a.jsonl.zst": pa.compress(jsonl(CHATS).encode(), "zstd", asbytes=True),
    "array.json": json.dumps(CHATS),
    "indented.json": json.dumps(CHATS, indent=2),
    "lines.json": jsonl(CHATS),
    "array.jsonl": json.dumps(CHATS, indent=1),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in CHATS),
    "a.parquet": parquet(CHATS),
    "flat.parquet": parquet(FLAT),
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "a.csv.gz": gzip.compress(table().encode()),
    "messages.csv": table([[json.dumps(row["messages"])] for row in CHATS], ["messages"]),
    "UPPER.JSONL": jsonl(CHATS),
    "bom.jsonl": "\ufeff" + jsonl(CHATS),
    "bom.json": "\ufeff" + json.dumps(CHATS),
    "bom.csv": "\ufeff" + table(),
    "crlf.jsonl": jsonl(CHATS).replace("\n", "\r\n"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "blank.jsonl": "\n" + jsonl(CHATS).replace("\n", "\n  \n"),
    "blank.csv": table([PAIRS[0], [], ["", ""], *PAIRS[1:]]),
    "commas.jsonl": jsonl(CHATS).replace("\n", ",\n"),
    "roles.jsonl": jsonl(CHATS).replace('"user"', '"Human"').replace('"assistant"', '"Assistant"'),
    "keys.jsonl": jsonl(CHATS).replace('"messages"', '" Messages "').replace('"role"', '"Role"'),
    "header.csv": table(header=["Prompt ", " COMPLETION"]),
    "semicolons.csv": table(delimiter=";"),
    "title.csv": "Questions, and what to answer\n\n" + table(),
    "numbers.jsonl": jsonl(FLAT).replace('"5"', "5").replace('"3.10"', "3.10"),
    "numbers-in-messages.json": json.dumps(CHATS).replace('"5"', "5").replace('"3.10"', "3.10"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_container_gives_the_clean_files_tokens(load, write, name):
    clean, saved = load(CHATS), load(write(SAVED[name], name))
    assert len(clean.train) == 3
    assert tokens(saved.train) == tokens(clean.train)
    assert saved.fingerprint == clean.fingerprint


def test_folders_and_globs_are_read_in_name_order(load, write, tmp_path):
    write(CHATS[:1], "parts/a.jsonl")
    write(table(PAIRS[1:]), "parts/more/b.csv")
    write("notes", "parts/README.md")
    write(CHATS, "parts/.ipynb_checkpoints/a.jsonl")
    for path in ("parts", "parts/**/*"):
        corpus = load(tmp_path / path)
        assert tokens(corpus.train) == tokens(load(CHATS).train)
        assert [r.origin.rpartition("/")[2] for r in corpus.train] == ["a.jsonl:1", "b.csv:2", "b.csv:5"]
    assert tokens(load(tmp_path / "parts", limit=2).train) == tokens(load(CHATS[:2]).train)


def test_a_folders_test_split_is_not_trained_on(load, write, tmp_path):
    write(CHATS[:2], "set/train.jsonl")
    write(CHATS[2:], "set/test.jsonl")
    corpus = load(tmp_path / "set", eval_path=str(tmp_path / "set"))
    assert tokens(corpus.train) + tokens(corpus.eval) == tokens(load(CHATS).train)
    assert len(corpus.eval) == 1
    with pytest.raises(UserError, match=r"no split 'dev'.*train, test"):
        load(tmp_path / "set", split="dev")
    write(CHATS, "set/more.jsonl")
    with pytest.raises(UserError, match=r"more\.jsonl is in no split"):
        load(tmp_path / "set")


def test_save_to_disk_folders(load, tmp_path):
    splits = {"train": datasets.Dataset.from_list(CHATS[:2]), "test": datasets.Dataset.from_list(CHATS[2:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    corpus = load(tmp_path / "saved", eval_path=str(tmp_path / "saved/test"))
    assert tokens(corpus.train) + tokens(corpus.eval) == tokens(load(CHATS).train)


def tool_row(name, properties, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tool = {"name": name, "parameters": {"type": "object", "properties": properties}}
    row = chat("Go", "", tools=[{"type": "function", "function": tool}])
    row["messages"][1]["tool_calls"] = [call]
    return row


TOOL_ROWS = [
    tool_row("weather", {"city": {"type": "string"}}, {"city": "Oslo"}),
    tool_row("add", {"x": {"type": "number"}}, {"x": 7}),
    tool_row("add", {"x": {"type": "string", "default": None}}, {"x": "seven"}),
]


@pytest.mark.parametrize("container", ["jsonl", "json", "parquet", "saved"])
def test_tools_that_differ_between_rows_are_rendered_as_written(load, write, decode, tmp_path, container):
    rows = TOOL_ROWS[:2] if container == "parquet" else TOOL_ROWS  # one Arrow column has one type
    path = tmp_path / "saved"
    if container == "saved":
        datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(path)
    else:
        path = write({"jsonl": jsonl, "json": json.dumps, "parquet": parquet}[container](rows), f"t.{container}")
    together = load(path).train
    assert tokens(together) == [tokens(load([row]).train)[0] for row in rows]
    for record, row in zip(together, rows, strict=True):
        assert json.dumps(row["tools"][0]) in decode(record.samples[0].tokens)


def test_an_array_larger_than_the_read_buffer_keeps_its_rows_and_lines(tmp_path):
    rows = [{"text": f"{i} " + "é]," * 300} for i in range(3000)]
    path = tmp_path / "big.json"
    path.write_text(json.dumps(rows, indent=1))
    read = list(files.read_rows(path, lambda cells: True))
    assert [(line, json.loads(raw)) for line, raw in read] == [(2 + 3 * i, row) for i, row in enumerate(rows)]


BROKEN = {
    "cut.json": (json.dumps(CHATS, indent=1)[:-2], "cut.json:37: not valid JSON: the file ends too early"),
    "comma.json": ('[\n{"text": "a"},\n{"text" "b, and some more words"}]', "comma.json:3: not valid JSON"),
    "cut.jsonl.gz": (gzip.compress(jsonl(CHATS).encode())[:-20], "Cannot read .*cut.jsonl.gz"),
    "cut.parquet": (parquet(CHATS)[:-20], "Cannot read .*cut.parquet"),
    "utf16.csv": (table().encode("utf-16"), "utf16.csv:1: .*save the file as UTF-8"),
    "latin.jsonl": (jsonl(CHATS).encode("latin-1"), "latin.jsonl:2: .*save the file as UTF-8"),
    "half.jsonl": ('{"text": "a \\ud83d b"}', "half.jsonl:1: .*not valid UTF-8"),
    "quote.csv": ('prompt,completion\na,b\n"c,d\ne,f\n', "quote.csv:3: .*double each quote"),
    "ragged.csv": ("prompt,completion\na,b\nc,d,e\n", "ragged.csv:3: the row has 3 cells"),
    "twice.csv": ("prompt,completion,completion\na,b,c\n", "two columns are called 'completion'"),
    "names.csv": ("q;a\n1;2\n", "columns 'q', 'a'.*data.columns.prompt"),
    "kinds.csv": ("id,kind,body\n1,text,a\n2,code,b\n", "columns 'id', 'kind', 'body'"),
    "deep.jsonl": ('{"text": ' + "[" * 100 + "]" * 100 + "}", "deep.jsonl:1: .*limit of 64 levels"),
    "deeper.jsonl": ('{"text": ' + "[" * 100_000, "deeper.jsonl:1: .*limit of 64 levels"),
    "deeper.json": ("[\n" + '{"a":' * 100_000, "deeper.json:2: .*limit of 64 levels"),
    "empty.jsonl": ("\n", "has no rows"),
    "empty.csv": ("", "has no rows"),
    "book.xlsx": ("PK", "Cannot tell how to read"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_cause(load, write, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=message):
        load(write(content, name))


def test_a_row_past_the_size_limit_is_refused(load, write):
    rows = [{"text": "x" * files.MAX_ROW}, CHATS[0]]
    with pytest.raises(UserError, match=r"big.json:1: .*longer than the limit"):
        load(write(json.dumps([{"text": "x" * 3 * files.MAX_ROW}]), "big.json"))
    corpus = load(rows, skip_bad_rows=True)
    assert "data.jsonl:1: the row is longer than the limit" in corpus.summary["skipped_rows"][0]
    assert [record.origin[-7:] for record in corpus.train] == ["jsonl:2"]


def test_a_missing_path_is_named(load, tmp_path):
    for path in ("nothing.jsonl", "data/nothing.jsonl.gz", tmp_path / "nothing", tmp_path / "*.jsonl"):
        with pytest.raises(UserError, match=r"Found no .* file at"):
            load(path)
