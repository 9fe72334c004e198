"""Finds out why a loss or a gradient is not finite."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from trainer.config import Config
from trainer.data.sample import Record
from trainer.distributed.job import Job
from trainer.engines.pieces import READ_ELEMENTS
from trainer.errors import UserError
from trainer.export.keys import is_tied
from trainer.learner.learner import Learner
from trainer.metrics import EvalRecord, RowLoss
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.model.weights import BaseWeights
from trainer.resources.hub import model_folder
from trainer.training.task import datum_of

ROWS_SHOWN = 8


class Divergence:
    """Each method ends the job if its check fails. Every rank makes the same calls."""

    def __init__(self, learner: Learner, job: Job) -> None:
        self._learner, self._job = learner, job

    def check_evaluation(self, evaluation: EvalRecord, records: Sequence[Record]) -> None:
        if not math.isfinite(evaluation.loss):
            self.fail("The evaluation loss is not finite.", records, evaluation.rows)

    def check_result(self, records: Sequence[Record], steps: int, evaluated: bool) -> None:
        """Unless an evaluation has shown what the last update did, a few of its `records` are scored once more."""
        if not self._learner.engine.optimizer.steps:
            self.fail(f"Nothing was trained: all {steps} steps were skipped, as no gradient was finite.", records)
        data = [datum_of(sample) for record in records[: self._learner.world.size] for sample in record.samples]
        with torch.compiler.set_stance("force_eager"):  # one pass does not repay compiling it
            finite = evaluated or self._learner.forward(data).flat.isfinite().all()
        if not finite or self._broken_weight():
            self.fail("The trained model's output is not finite, so it is not exported.", records)

    def fail(self, what: str, records: Sequence[Record], rows: Sequence[RowLoss] = ()) -> None:
        """`rows` are the losses of `records`, where they are known."""
        records = [records[i] for i, row in enumerate(rows) if not math.isfinite(row.loss)] or records
        broken = self._broken_weight()
        self._job.fail(UserError("" if self._job.rank else f"{what} {self._cause(records, broken)}"))

    def _cause(self, records: Sequence[Record], broken: str | None) -> str:
        config, updates = self._learner.config, self._learner.engine.optimizer.steps
        if place := _in_base(config, records, broken):
            return f"The base model {config.model_path} holds NaN or infinite values, in {place}. Get a sound copy."
        if broken and not updates and config.train.init_from:
            return f"train.init_from={config.train.init_from} holds NaN or infinite values, in {broken}."
        named = ", ".join(record.origin for record in records[:ROWS_SHOWN])
        named += f" and {len(records) - ROWS_SHOWN} more" if len(records) > ROWS_SHOWN else ""
        if not updates:
            wider = "" if config.precision == "fp32" else ", or try precision=fp32"
            return f"The weights are finite and not yet updated, so the model overflows on {named}. Check them{wider}."
        lower = f"Training has diverged. Start a new run with a lower optim.lr than {config.optim.lr:g}"
        return f"{broken} is not finite. {lower}." if broken else f"{lower}, or check these rows: {named}."

    def _broken_weight(self) -> str | None:
        """A trained weight that is not finite, on any rank."""
        pieces = self._learner.engine.masters()
        sums = torch.stack([piece.values.sum() for piece in pieces.values()]).tolist()
        ours = next((name for name, total in zip(pieces, sums, strict=True) if not math.isfinite(total)), None)
        return next(filter(None, self._learner.world.gather(ours)), None)


def _in_base(config: Config, records: Sequence[Record], broken: str | None) -> str | None:
    """Where the stored weights are not finite. Untied input embeddings count only where used, unless `broken`."""
    folder = model_folder(config)
    lm = build_skeleton(read_text_config(folder, config.model.overrides), torch.bfloat16)
    base, tokens = BaseWeights(folder, lm), [sample.tokens for record in records for sample in record.samples]
    for name, weight in lm.named_parameters():
        if weight is lm.get_input_embeddings().weight and not is_tied(lm) and name != broken:
            for row in np.unique(np.concatenate(tokens)).tolist():
                if not base.read(name, row * weight.shape[1], (row + 1) * weight.shape[1]).isfinite().all():
                    return f"row {row} of {name}"
        else:
            starts = range(0, weight.numel(), READ_ELEMENTS)
            if not all(base.read(name, start, start + READ_ELEMENTS).isfinite().all() for start in starts):
                return name
    return None
