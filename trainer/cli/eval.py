"""`trainer eval`"""

import json
from functools import partial
from typing import TYPE_CHECKING

from trainer.cli.ranks import run_on_ranks
from trainer.config import Config

if TYPE_CHECKING:
    from trainer.distributed.job import Job


def main(argv: list[str]) -> None:
    words = [_spelled_out(word, before) for before, word in zip(["", *argv], argv, strict=False)]
    run_on_ranks("eval", words, partial(_score, words))


def _spelled_out(word: str, before: str) -> str:
    """`trainer eval RUN` means `trainer eval model.path=RUN`."""
    bare = "=" not in word and not word.startswith(("-", "~")) and not (before.startswith("-") and "=" not in before)
    return f"model.path={json.dumps(word, ensure_ascii=False)}" if bare else word


def _score(words: list[str], config: Config, job: "Job") -> None:
    from trainer.cli.scoring import score

    metrics = score(config, job, words)
    if job.rank == 0:
        print(json.dumps(metrics, indent=2))
