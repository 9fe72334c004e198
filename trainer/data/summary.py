"""Counts of what is trained and what is not, and the start-up lines that report them."""

import itertools
from typing import Any

import numpy as np

from trainer.config.data import DataConfig
from trainer.data.split import Split
from trainer.data.store import Store

SKIPPED_ROWS_SHOWN = 10
TOOLS_SHOWN = 5
# Prefixes: of an ignored column among a store's fields, and of an undefined tool among its counts.
IGNORED, UNDEFINED = "ignored:", "undefined:"


def summarize(train: Split, held: Split, stores: list[Store], data: DataConfig) -> dict[str, Any]:
    """Sizes and turns are those of the training split; losses are counted over all the data."""
    dropped = {
        "bad_rows": sum(store.counts["bad_rows"] for store in stores),
        "too_long_rows": sum(store.counts["too_long_rows"] for store in stores),
        "too_long_samples": sum(len(store.too_long) for store in stores),
        "too_long_targets": sum(int(store.too_long["targets"].sum()) for store in stores),
    }
    skipped = itertools.chain.from_iterable(store.bad_rows() for store in stores)
    return _sizes(train) | {
        "eval": _sizes(held),
        "sources": [{"name": p.name, "weight": p.weight} | _sizes(Split([p])) for p in train.parts],
        "rejected_records": dropped["bad_rows"] + dropped["too_long_rows"],
        "truncated_records": sum(int(np.count_nonzero(store.records["lost_turns"])) for store in stores),
        "dropped": dropped,
        "skipped_rows": list(itertools.islice(skipped, SKIPPED_ROWS_SHOWN)),
        "max_length": data.max_length,
        "model_context": stores[0].about["context"],
        "longest_dropped": max(int(store.too_long["length"].max(initial=0)) for store in stores),
        "turns": {mode: int(train.column(mode).sum()) for mode in ("thinking_on", "thinking_off")},
        "default_thinking": stores[0].about["default_thinking"],
        "unused_columns": sorted({name for store in stores for name in store.about["unused_columns"]}),
        "undefined_tool_rows": sum(store.counts["undefined_tool_rows"] for store in stores),
        "undefined_tools": sorted(
            {key.removeprefix(UNDEFINED) for store in stores for key in store.counts if key.startswith(UNDEFINED)}
        )[:TOOLS_SHOWN],
        "leaked_eval_records": len(leaked(train, held)),
    }


def leaked(train: Split, held: Split) -> list[int]:
    """The evaluation records whose prompt is also trained on."""
    return np.flatnonzero(np.isin(held.column("prompt"), train.column("prompt"))).tolist()


def _sizes(split: Split) -> dict[str, int]:
    totals = {name: int(split.column(name).sum()) for name in ("samples", "tokens", "targets")}
    return {"records": len(split), **totals, "longest": int(split.column("longest").max(initial=0))}


def describe(summary: dict[str, Any]) -> list[str]:
    sizes = "{records:,} records, {samples:,} samples, {tokens:,} tokens, {targets:,} targets"
    sizes += ", longest {longest:,}"
    lines = [f"Training data: {sizes.format(**summary)}."] if summary["records"] else []
    if len(summary["sources"]) > 1:
        lines += [f"  {s['name']} (weight {s['weight']:g}): {sizes.format(**s)}." for s in summary["sources"]]
    if summary["eval"]["records"]:
        lines.append(f"Evaluation data: {sizes.format(**summary['eval'])}.")
    if count := summary["leaked_eval_records"]:
        lines.append(f"{count:,} evaluation records have a prompt that is also in the training data.")
    if summary["model_context"] and summary["longest"] > summary["model_context"]:
        lines.append(
            f"Some samples are longer than the model's context of {summary['model_context']:,} tokens. "
            "Lower data.max_length to drop them."
        )
    if names := summary["unused_columns"]:
        lines.append(f"Columns not used: {', '.join(map(repr, names))}.")
    if count := summary["undefined_tool_rows"]:
        lines.append(
            f"{count:,} rows call a tool that they do not define, such as "
            f"{', '.join(map(repr, summary['undefined_tools']))}. The model learns to call it without seeing it; "
            "list it in the row's `tools` if it will be offered at inference."
        )
    return lines + _thinking(summary) + _losses(summary)


def _thinking(summary: dict[str, Any]) -> list[str]:
    on, off = summary["turns"]["thinking_on"], summary["turns"]["thinking_off"]
    default = summary["default_thinking"]
    if not on + off:
        return []
    if default is None:
        return [f"Turns: {on:,} with reasoning, {off:,} without. The template has no thinking switch."]
    lines = [f"Turns: {on:,} with thinking on, {off:,} with thinking off."]
    if others := off if default else on:
        served, trained = ("on", "off") if default else ("off", "on")
        lines.append(
            f"The template has thinking {served} by default, but {others:,} turns are trained with it "
            f"{trained}. Turn thinking {trained} at inference to get what they teach."
        )
    return lines


def _losses(summary: dict[str, Any]) -> list[str]:
    lines, dropped = [], summary["dropped"]
    if dropped["too_long_samples"]:
        lines.append(
            f"Dropped {dropped['too_long_samples']:,} samples ({dropped['too_long_targets']:,} targets) "
            f"longer than data.max_length={summary['max_length']}: {dropped['too_long_rows']:,} records are "
            f"gone and {summary['truncated_records']:,} lost turns. "
            f"data.max_length={summary['longest_dropped']} would keep them all."
        )
    if dropped["bad_rows"]:
        lines.append(f"Skipped {dropped['bad_rows']:,} bad rows:")
        lines += [f"  {row}" for row in summary["skipped_rows"]]
        if more := dropped["bad_rows"] - len(summary["skipped_rows"]):
            lines.append(f"  and {more:,} more, which `trainer inspect` lists.")
    return lines
