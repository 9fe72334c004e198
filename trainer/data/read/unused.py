"""Refuses a row if a column or a message's field that is not read would change what the row means."""

import re
from typing import Any

from trainer.data.chat import ROLES, BadRow, Chat, Unread
from trainer.data.read.columns import MASKS, NAMES, RowLayout, plain
from trainer.data.read.spellings import ANSWERS, role_of, texts

_PER_TOKEN = re.compile("mask|label|loss|weight")
_MASK_NAMES = {name for field in ("labels", *MASKS) for name in NAMES[field]}

# What a name says that it holds. Any other name is metadata.
_KINDS = {
    "role": r"(author_|message_)?role|speaker|from|sender|channel",
    "system": r"(sys|system)(_?(prompt|message|msg|instruction|content|text|role))?s?|preamble"
    r"|(developer|custom)_(prompt|message|instruction)s?|developer",
    "tools": r"((available|xml|python)_)?(tools?|functions|apis)"
    r"|(tool|function|api)s?_(list|json|def|definition|declaration|description|schema|spec)s?",
    "calls": r"(tool|function|api)_?(call|use|result|response|output)s?|recipient|observations?",
    "label": r"(\w+_)?label|labels|kto_tag|thumbs_up|verdict|winner|preference"
    r"|(is_)?(correct|desirable|good|accepted|approved|preferred|safe|valid)|is_chosen|correctness",
    "veto": r"(is_)?(incorrect|wrong|undesirable|bad|unsafe|masked)|is_rejected",
    "reward": r"reward",
    "weight": r"((loss|sample|example|train|training)_)?(weight|mask)s?|loss_scale|train(able)?",
    "reasoning": r"((complex|long|deepseek|model|assistant|chosen|rejected)_)?"
    r"(reasoning|thinking|thoughts?|co_?t|chain_of_thought)(_(content|trace|steps|trajectory|trajectories))?",
    "answer": r"((final|correct|corrected|revised|edited|gold|ideal|expected|target|best|model|assistant|bot|chosen"
    r"|rejected|generated|long|full)_)?"
    r"(completion|output|response|answer|solution|reply|replies|target)s?(_?(\d+|[ab]|text))?"
    r"|assistant|chosen|rejected(_messages)?|(non_)?preferred_output|ground_truth",
    "prompt": r"(user_|follow_?up_)?(prompt|instruction|question|problem|query|input)s?(_?\d+|_text)?"
    r"|(user|human)(_message)?",
    "context": r"(context|passage|paragraph|document|article)s?|(chat_|conversation_)?history|turns|dialog(ue)?",
    "input": r"text|choices|options|(choice|option)_?[a-e\d]|[a-d]",
    "media": r"(image|img|audio|video)s?_(url|path|file)s?",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{names})" for kind, names in _KINDS.items()))
_YES = {"true", "1", "yes", "good", "correct", "desirable", "positive", "chosen", "accepted", "safe"}
_NO = {"false", "0", "-1", "no", "bad", "incorrect", "undesirable", "negative", "rejected", "unsafe"}
# kind -> what it holds, and the key of `data.columns` that reads it
_HOLDS = {
    "role": ("a role", None),
    "system": ("a system prompt", "system"),
    "tools": ("tools", "tools"),
    "calls": ("a tool's call or result", None),
    "label": ("a label", None),
    "weight": ("a weight or a mask", None),
    "reasoning": ("reasoning", "reasoning"),
    "answer": ("an answer", "completion"),
    "prompt": ("part of the prompt", "input"),
    "context": ("part of the prompt", "input"),
    "input": ("part of the prompt", "input"),
    "media": ("an image, audio or video", None),
}
# shape -> the keys of `data.columns` that add a column to what it reads
_READABLE = {
    "exchange": ("system", "tools", "reasoning", "input", "completion"),
    "messages": ("system", "tools", "reasoning"),
    "pair": ("system", "tools"),
}
_VERDICTS = ("veto", "reward")
_PROSE = ("system", "tools", "calls", "prompt", "context")  # which a flag or a count cannot be
_MAY_BE_ID = ("user", "human", "developer", "document", "article")
_REFERENCES = re.compile(r"((final|correct|gold|expected)_)?(answer|solution)s?|ground_truth")


def meaning(name: str, value: Any) -> str | None:
    """The kind of a column or field, if leaving it out could change what is trained."""
    found = _KIND.fullmatch(plain(name))
    if not found or value != value or not any(text not in ("[]", "{}") for text in texts(value)):
        return None
    name, kind, word = plain(name), str(found.lastgroup), _word(value)
    if name == "chosen" and word in _YES | _NO:
        kind = "label"
    if kind in _PROSE and re.fullmatch(r"true|false|\d+", word):
        return None
    if (kind == "reasoning" or name in _MAY_BE_ID) and re.fullmatch(r"[\w.@/:-]+", word, re.ASCII):
        return None
    harmless = {
        "role": name in ("from", "sender", "channel") and word not in (*ROLES, "analysis", "commentary"),
        "label": word in _YES or (name.endswith("_label") and word not in _NO),
        "veto": word not in _YES,
        "answer": value is False,
        "reward": not re.fullmatch(r"-[\d.]+(e.*)?|0|false", word),
        "weight": word in _YES,
    }
    return None if harmless.get(kind) else kind


def lost(kind: str, value: Any) -> str:
    """Why a value of this kind cannot just be left out."""
    if kind in _VERDICTS or (kind == "label" and _word(value) in _NO):
        return f"is {_word(value)}, which marks an unwanted answer"
    return f"holds {_HOLDS[kind][0]}, which would be lost"


def check_meaning(row: dict[str, Any], layout: RowLayout, content: object) -> None:
    """A column is only a note if the row says all of it anyway, or if the user has chosen another in its place."""
    kinds = {name: kind for name in layout.unused if (kind := meaning(name, row[name]))}
    if layout.shape == "text":  # its label is a class, whichever the value
        kinds |= {name: "answer" for name in layout.unused if plain(name) == "label" and row[name] not in (None, "")}
    kinds = {name: kind for name, kind in kinds.items() if not _is_note(name, kind, layout, content)}
    if names := [name for name, kind in kinds.items() if not _is_repeated(name, row[name], kind, content)]:
        name, kind = names[0], kinds[names[0]]
        raise Unread(f"'{name}' {lost(kind, row[name])}; {_remedy(name, kind, row, layout)}", *names)


def check_kept(fields: dict[str, Any], layout: RowLayout, chat: Chat) -> None:
    """Beside a conversation that is given whole, a prompt is not read, so it must only repeat its start."""
    answers = [fields[field] for field in ANSWERS if field in fields]
    whole = any(isinstance(each, list) and len(each) > 1 and role_of(each[0]) != "assistant" for each in answers)
    if not (whole or "messages" in fields):
        return
    if answers and not whole and (given := fields["messages"]) and isinstance(given, list):
        answered = role_of(given[-1]) == "assistant" and not given[-1].get("tool_calls")
        if answered and chat.messages[-1].role == "assistant":
            raise BadRow("the messages end in an answer already, and another would follow it; remove one")
    for field in ("prompt", "input", "history"):
        value = fields.get(field)
        asked = [each for each in value if role_of(each) in (None, "user")] if isinstance(value, list) else value
        if isinstance(asked, str | list) and not _repeats(asked, _said([chat])):
            name = layout.columns.get(field) or layout.columns["input"]
            cause = f"'{name}' is not in the row's conversation, and would be lost; add it to the messages"
            if layout.shape == "exchange" and "completion" not in layout.named:
                raise BadRow(f"{cause}, or train those alone with data.columns.messages={layout.columns['completion']}")
            raise Unread(cause, name)


def check_unused(row: dict[str, Any], layout: RowLayout) -> None:
    for name in layout.unused:
        if (kind := plain(name)) == "weight" and _word(row[name]) in ("0", "false"):
            raise Unread(f"'{name}' is 0, so the row is not to be trained; remove the row", name)
        if kind == "label" and _word(row[name]) == "false" and layout.shape != "text":
            raise Unread(f"'{name}' {lost(kind, False)}; remove the row", name)
    if layout.shape == "tokens":
        _check_masks(row, layout)
    elif layout.shape == "text" and "text" not in layout.named and _filled(row, "prompt"):
        for name in row:
            if plain(name) in NAMES["completion"]:
                raise BadRow(f"the {name} column is empty; to train the text alone, set data.columns.text")


def check_answered(chat: Chat, row: dict[str, Any]) -> None:
    """For a conversation that was read without a completion."""
    if chat.messages[-1].role == "user" and (name := _filled(row, "completion")):
        raise BadRow(f"the messages end in a user's turn; if '{name}' answers it, set data.columns.completion={name}")


def _is_note(name: str, kind: str, layout: RowLayout, content: Any) -> bool:
    if layout.shape == "tokens":  # any text is what the tokens were made from
        return kind not in ("label", "weight", *_VERDICTS)
    if layout.shape == "text":
        return "text" in layout.named or kind in ("media", "reward")
    if kind == "answer":
        # Beside whole conversations, a reference answer is what they were checked against.
        whole = layout.shape != "exchange" and content[0].messages[-1].role == "assistant"
        return bool(layout.named & {"completion", "chosen"}) or (whole and bool(_REFERENCES.fullmatch(plain(name))))
    if kind == "reasoning" and layout.shape == "pair":  # one for both answers is the judge's
        return not plain(name).startswith(("chosen", "rejected"))
    if kind == "reasoning":
        return kind in layout.named or bool(content[0].messages[-1].reasoning)
    if layout.shape == "messages" and plain(name) in ("prompt", "problem", "text"):  # its source, or its rendering
        return True
    return (kind in layout.named and kind != "input") or (kind == "reward" and layout.shape == "pair")


def _is_repeated(name: str, value: Any, kind: str, content: Any) -> bool:
    if kind not in ("system", "reasoning", "answer", "prompt", "context", "input") or plain(name) == "label":
        return False
    if plain(name) == "text":  # as in Alpaca, it may be the whole row in some template
        asked = next((each.content for each in content[0].messages if each.role == "user"), "")
        if asked.strip().partition("\n")[0].strip() in str(value):
            return True
    return _repeats(value, _said(content, "assistant" if kind == "answer" else None))


def _remedy(name: str, kind: str, row: dict[str, Any], layout: RowLayout) -> str:
    if layout.shape == "text" and kind in ("label", "answer"):
        return (
            f"train it as the answer with data.columns.prompt={layout.columns['text']} data.columns.completion={name}"
        )
    if kind in ("label", *_VERDICTS):
        return "remove the rows that are not to be trained"
    if kind == "answer" and plain(name).startswith(("rejected", "non_preferred")):
        if layout.shape != "exchange":
            return "write the row as a pair of `chosen` and `rejected`, for objective=dpo"
        pair = f"data.columns.chosen={layout.columns['completion']} data.columns.rejected={name}"
        return f"train the pair with objective=dpo {pair}"
    field = _HOLDS[kind][1]
    fits = field in _READABLE.get(layout.shape, ()) and (field == "tools" or not isinstance(row[name], list | dict))
    if fits and (field == "completion" or row.get(layout.columns.get(str(field), "")) in (None, "")):
        return f"read it with data.columns.{field}={name}"
    return "write the row as `messages` that hold it"


def _said(content: object, role: str | None = None) -> str:
    if not isinstance(content, list):
        return str(content)
    return "\n".join(
        f"{message.reasoning}\n{message.content}\n{' '.join(texts([vars(call) for call in message.tool_calls]))}"
        for chat in content
        for message in chat.messages
        if role in (None, message.role)
    )


def _repeats(value: Any, said: str) -> bool:
    return all(piece.strip() in said for text in texts(value) for piece in re.split("</?think>", text))


def _word(value: Any) -> str:
    """In lower case, and a number in one spelling: `1.00` and `1E+00` are `1`."""
    word = str(value).strip()[:40].lower()
    return f"{float(word) + 0:.15g}" if re.fullmatch(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?", word) else word


def _check_masks(row: dict[str, Any], layout: RowLayout) -> None:
    for name in layout.unused:
        if _PER_TOKEN.search(plain(name)) and str(row[name]).lstrip().startswith("["):
            raise Unread(f"'{name}' would be lost; say what is trained in `labels` or `loss_mask`", name)
    masks = [name for name in row if plain(name) in _MASK_NAMES or name == layout.columns.get("labels")]
    if masks and all(row[name] in (None, "") for name in masks):
        raise BadRow(f"the {masks[0]} column is empty; fill it, or remove it to train every token")


def _filled(row: dict[str, Any], field: str) -> str | None:
    """A column that has one of the field's usual names, and a value."""
    return next((name for name in row if row[name] not in (None, "") and plain(name) in NAMES[field]), None)
