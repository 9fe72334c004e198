"""TRL's SFTTrainer or DPOTrainer, whose loss is always chunked: python -m bench.peers.with_trl JOB.json"""

import sys

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from bench.peers import feed
from bench.peers.job import Job
from bench.peers.stock import load_model


class TokenizedDpoTrainer(feed.Tokenized, DPOTrainer):
    pass


def padding_tokenizer() -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"end": 0}, "end")), eos_token="end")


def main(job: Job) -> None:
    options = job.options
    settings = {
        "output_dir": job.folder,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": not options.fp32,
        "activation_checkpointing": options.recompute,
        "use_liger_kernel": options.liger,
        "optim": "adamw_torch_fused",
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "max_steps": len(job.steps),
        "per_device_train_batch_size": options.rows,
        "max_length": None,
        "pad_to_multiple_of": options.multiple,
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    parts = {
        "model": load_model(job),
        "train_dataset": Dataset.from_list(job.rows),
        "processing_class": padding_tokenizer() if job.random else AutoTokenizer.from_pretrained(job.model),
    }
    if job.beta:
        trainer = TokenizedDpoTrainer(args=DPOConfig(**settings, beta=job.beta, precompute_ref_log_probs=True), **parts)
    else:
        config = SFTConfig(**settings, padding_free=options.packed, dataset_kwargs={"skip_prepare_dataset": True})
        trainer = SFTTrainer(args=config, **parts)
    feed.train(trainer, job, trainer.data_collator)


if __name__ == "__main__":
    main(Job.read(sys.argv[1]))
