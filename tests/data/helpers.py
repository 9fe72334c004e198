import json


def chat(*texts, **columns):
    """A row whose messages alternate between the user and the assistant."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)], **columns}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def tokens(split):
    """Everything that a split trains, as plain lists."""
    return [[(s.tokens.tolist(), s.trained.tolist()) for s in record.samples] for record in split]
