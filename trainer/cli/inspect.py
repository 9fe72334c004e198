"""`trainer inspect`: what would be trained."""

import json
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from trainer.cli import command_parser
from trainer.config import load_config
from trainer.resources import environment
from trainer.utils.terminal import printable

BAR = 40
SPAN = 1200  # characters of one span that are shown without --full
TRAINED = "bold green"


def main(argv: list[str]) -> None:
    parser = command_parser("inspect")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--records", type=int, default=2, metavar="N", help="records shown of each source")
    parser.add_argument("--full", action="store_true", help="show long passages whole")
    args = parser.parse_intermixed_args(argv)
    if args.records < 0:
        parser.error("--records cannot be negative")
    config = load_config(args.overrides, args.config_dir)
    environment.configure(config)

    from trainer.data import load_corpus
    from trainer.data.inspection import inspect_corpus
    from trainer.data.summary import describe
    from trainer.data.tokenizer import load_tokenizer
    from trainer.resources.hub import model_folder
    from trainer.training.inheritance import preview

    config = preview(config)
    corpus = load_corpus(config)
    tokenizer = load_tokenizer(model_folder(config, weights=False), config.data.add_tokens) if args.records else None
    report = inspect_corpus(corpus, config, tokenizer, args.records)
    if args.json:
        print(json.dumps(report, indent=2))
        return
    console = Console(soft_wrap=True)
    for line in _examples(report["examples"], args.full):
        console.print(line)
    for fact in [*_histogram(report["histogram"]), "", *describe(report), *_findings(report)]:
        console.print(Text(printable(fact)))


def _examples(examples: list[dict[str, Any]], full: bool) -> Iterator[Text]:
    if examples:
        yield Text.assemble("Trained tokens look ", ("⟦like this⟧", TRAINED), ".\n")
    for example in examples:
        for number, spans in enumerate(example["samples"], 1):
            tokens = sum(span["tokens"] for span in spans)
            targets = sum(span["tokens"] for span in spans if span["trained"])
            title = f"{printable(example['origin'])}, sample {number} of {len(example['samples'])}"
            yield Text(f"── {title}: {tokens:,} tokens, {targets:,} targets", "bold")
            yield Text.assemble(*(_span(span, full) for span in spans), "\n")


def _span(span: dict[str, Any], full: bool) -> Text:
    text, half = span["text"], SPAN // 2
    if not full and len(text) > SPAN + 100:
        text = f"{text[:half]} [… {len(text) - SPAN:,} characters …] {text[-half:]}"
    text = "\n".join(map(printable, text.split("\n")))
    # The brackets carry the meaning where there is no colour, as in a log file.
    return Text(f"⟦{text}⟧", TRAINED) if span["trained"] else Text(text, "dim")


def _histogram(bins: list[dict[str, int]]) -> Iterator[str]:
    yield "Sample lengths, in tokens:"
    tallest = max(each["samples"] for each in bins)
    for each in bins:
        bar = "█" * -(-BAR * each["samples"] // tallest)
        yield f"  {each['from']:>7,} to {each['to']:>7,}  {each['samples']:>9,} {bar}".rstrip()


def _findings(report: dict[str, Any]) -> Iterator[str]:
    if sharing := report["sharing"]:
        tokens, distinct = sharing["tokens"], sharing["distinct_tokens"]
        yield (
            f"Sharing prefixes saves up to {1 - distinct / tokens:.1%}: "
            f"steps 1 to {sharing['steps']} hold {tokens:,} tokens, of which {distinct:,} are distinct."
        )
    for leak in report["leaks"]:
        yield f"The prompt of {leak['eval']} (evaluation) is also that of {leak['train']} (training)."
