"""The workloads, and their steps as Espalier draws them and as a peer receives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from bench.peers.job import IGNORED, Row, Step
from trainer.config import Config, load_config
from trainer.data import Steps, load_corpus
from trainer.data.sample import Record
from trainer.errors import UserError
from trainer.resources.hub import model_folder
from trainer.utils.files import digest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Qwen3.5-9B at an eighth of its width, with SmolLM2's vocabulary: 134M weights.
HYBRID = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Workload:
    file: str
    overrides: tuple[str, ...]
    timed: int  # steps, after one that warms up
    target: float  # the ratio to the fastest peer that Espalier aims for
    ranks: int = 1
    qwen_template: bool = False

    def settings(self, data: Path) -> list[str]:
        template = f"data.chat_template={files('trl') / 'chat_templates/qwen3_5_think.jinja'}"
        return [f"data.path={data / self.file}", *self.overrides, *[template] * self.qwen_template]


# A typical step of two agent chats is 87,000 tokens to a peer. This seed starts with a small step to warm up on, then
# one of 55,000 tokens, whose longest sample is typical and which shares less than the whole file (4.4x against 5.9x).
AGENT = ("train.batch_size=2", "data.max_length=8192", "data.max_dropped_fraction=0.2", "train.seed=1217")
WORKLOADS = {
    "cot": Workload("cot.jsonl", ("train.batch_size=16",), 5, 2),
    "rollouts": Workload("rollouts.jsonl", ("train.batch_size=20", "data.group_by_prompt=true"), 3, 3),
    "agent": Workload("agent.jsonl", AGENT, 1, 5, qwen_template=True),
    "hybrid": Workload("cot.jsonl", ("train.batch_size=8",), 3, 1.5, qwen_template=True),
    "full": Workload("cot.jsonl", ("train.batch_size=16", "adapter=none"), 3, 1.5, ranks=2),
    "dpo": Workload("sharegpt_pairs.json", ("train.batch_size=4", "objective=dpo"), 3, 1.5),
}


@dataclass(frozen=True)
class Plan:
    """A workload made concrete."""

    name: str
    ranks: int
    overrides: list[str]
    config: Config
    model: Path
    total_steps: int  # of the whole run
    steps: list[list[Record]]  # those that are taken

    @property
    def dpo(self) -> bool:
        return self.config.objective.name == "dpo"

    @property
    def rows(self) -> list[list[Row]]:
        """Each step as a peer receives it."""
        return [peer_rows(records, self.dpo) for records in self.steps]

    @property
    def targets(self) -> list[int]:
        return [sum(map(target_count, rows)) for rows in self.rows]

    @property
    def identity(self) -> str:
        """Results can be compared only where this is equal."""
        return digest(self.rows, str(self.model), self.config.adapter.model_dump(), self.config.precision)


def make_plan(name: str, data: Path, work: Path, model: str | None, timed: int | None, extra: list[str]) -> Plan:
    workload = WORKLOADS[name]
    model = model or (str(save_hybrid(work / "hybrid")) if name == "hybrid" else SMOL)
    overrides = [f"model.path={model}", *workload.settings(data)]
    config = load_config(overrides + extra)
    steps, count = Steps(load_corpus(config), config), 1 + (timed or workload.timed)
    if count > steps.total:
        raise UserError(f"The {name} workload has {steps.total} steps, and {count} are needed. Lower --steps.")
    taken = [steps.records(step + 1) for step in range(count)]
    return Plan(name, workload.ranks, overrides + extra, config, model_folder(config), steps.total, taken)


def save_hybrid(folder: Path) -> Path:
    if not (folder / "tokenizer.json").exists():
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from bench.shapes import shape_config

        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        config = shape_config("qwen3.5-9b", **HYBRID, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def peer_rows(records: Sequence[Record], dpo: bool) -> list[Row]:
    if dpo:
        return [_pair(record) for record in records]
    return [
        {"input_ids": sample.tokens.tolist(), "labels": np.where(sample.trained, sample.tokens, IGNORED).tolist()}
        for record in records
        for sample in record.samples
    ]


def _pair(record: Record) -> Row:
    start = int(record.samples[0].trained.argmax())
    chosen, rejected = (sample.tokens.tolist() for sample in record.samples)
    split = all(sample.trained[start:].all() and not sample.trained[:start].any() for sample in record.samples)
    if not split or chosen[:start] != rejected[:start]:
        raise UserError(f"{record.origin} is not one prompt with two answers, which is all that the peers can train.")
    return {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}


def target_count(row: Row) -> int:
    if "labels" in row:
        return len(row["labels"]) - row["labels"].count(IGNORED)
    return len(row["chosen_ids"]) + len(row["rejected_ids"])


def length(row: Row) -> int:
    if "labels" in row:
        return len(row["labels"])
    return len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))


def arrange(rows: list[Row], ranks: int, size: int) -> Step:
    """A peer's best case: rows in order of length, so that there is least padding, dealt evenly to the ranks."""
    if len(rows) % ranks:
        raise UserError(f"{len(rows)} samples do not divide among {ranks} ranks. Change train.batch_size.")
    if "labels" not in rows[0] and len(rows) % size:
        raise UserError(f"DPO trainers weigh micro-batches alike, so {size} rows in each must divide {len(rows)}.")
    shares: list[list[Row]] = [[] for _ in range(ranks)]
    for place, row in enumerate(sorted(rows, key=length, reverse=True)):
        lap, rank = divmod(place, ranks)
        shares[-1 - rank if lap % 2 else rank].append(row)
    return [[share[i : i + size] for i in range(0, len(share), size)] for share in shares]
