"""Data sets that the project generates, named `builtin:NAME`."""

import json
import random
from collections.abc import Callable

THINGS = ["apples", "books", "coins", "eggs", "pens", "shells", "stamps", "tickets"]


def arithmetic() -> str:
    """JSONL of 300 distinct two-step word problems, each with its reasoning."""
    rng = random.Random(0)

    def below(n: int) -> int:
        return int(rng.random() * n)  # only random() gives the same values in every Python release

    rows: dict[str, str] = {}
    while len(rows) < 300:
        boxes, each, things = 2 + below(8), 3 + below(7), THINGS[below(len(THINGS))]
        start = boxes * each
        change = 2 + below(start - 2)
        verb, sign, result = ("get", "+", start + change) if below(2) else ("lose", "-", start - change)
        question = f"I have {boxes} boxes of {each} {things} and {verb} {change}. How many do I have now?"
        answer = {
            "role": "assistant",
            "reasoning_content": f"{boxes} * {each} = {start}. {start} {sign} {change} = {result}.",
            "content": f"You have {result} {things}.",
        }
        rows[question] = json.dumps({"messages": [{"role": "user", "content": question}, answer]})
    return "\n".join(rows.values()) + "\n"


BUILTIN: dict[str, Callable[[], str]] = {"arithmetic": arithmetic}
