"""Axolotl's own config, model loader and trainer: python -m bench.peers.with_axolotl JOB.json"""

import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from axolotl.cli.config import load_cfg
from axolotl.common.datasets import TrainDatasetMeta
from axolotl.core.trainers.dpo.trainer import AxolotlDPOTrainer
from axolotl.integrations.base import BasePlugin
from axolotl.train import setup_model_and_trainer
from datasets import Dataset

from bench.peers import feed
from bench.peers.job import Job, Row

CUDA = torch.cuda.is_available()
LIGER = ("liger_rope", "liger_rms_norm", "liger_glu_activation", "liger_fused_linear_cross_entropy")


class Arguments(BasePlugin):
    """Training arguments that Axolotl's config has no key for."""

    def get_training_args(self, cfg: Any) -> dict[str, Any]:
        # Its default on several ranks, a mean of each rank's mean, is another objective.
        return {"use_cpu": not CUDA, "average_tokens_across_devices": True}


class DpoTrainer(feed.Tokenized, AxolotlDPOTrainer):
    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        """From fp32 logits, as in its steps. It would sum the reference in bf16, which moves the first loss."""
        head = self.model.get_output_embeddings()
        with self.accelerator.autocast(), head.register_forward_hook(lambda _, __, logits: logits.float()):
            return super().compute_ref_log_probs(model, inputs)


def settings(job: Job) -> dict[str, Any]:
    options = job.options
    config = {
        "base_model": job.model,
        "output_dir": f"{job.folder}/output",
        "datasets": [{"path": job.folder}],  # required, but not read
        "plugins": ["bench.peers.with_axolotl.Arguments"],
        "bf16": not options.fp32,
        "fp16": False,
        "attn_implementation": options.attention,
        "gradient_checkpointing": options.recompute,
        "torch_compile": options.compiled,
        "torch_compile_regional": options.compiled,
        "sequence_len": max(sum(map(len, row.values())) for row in job.rows),
        "sample_packing": options.packed,
        "pad_to_sequence_len": None if options.rounded else False,
        "micro_batch_size": options.rows,
        "gradient_accumulation_steps": 1,
        "optimizer": "adamw_torch_fused",
        "learning_rate": job.lr,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "max_steps": len(job.steps),
        "logging_steps": 1,
        "save_strategy": "no",
        "dataloader_num_workers": 0,
    }
    if job.lora:
        config |= {"adapter": "lora", "lora_r": job.lora["r"], "lora_alpha": int(job.lora["lora_alpha"])}
        config |= {"lora_dropout": 0.0, "lora_target_linear": True}
        if not CUDA:  # on a GPU it turns them on by itself
            config |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False)
    if job.beta:
        config |= {"rl": "dpo", "rl_beta": job.beta, "precompute_ref_log_probs": True}
        config["trainer_cls"] = "bench.peers.with_axolotl.DpoTrainer"
    if options.liger:
        config |= dict.fromkeys(LIGER, True)
        config["plugins"] = ["bench.peers.with_axolotl.Arguments", "axolotl.integrations.liger.LigerPlugin"]
    return config


def main(job: Job) -> None:
    path = Path(job.folder, f"axolotl{job.rank}.yaml")
    path.write_text(yaml.safe_dump(settings(job)))
    cfg = load_cfg(str(path))
    if not job.lora:
        cfg.torch_dtype = torch.float32  # master weights; `bf16: true` alone would train bf16 ones
    if not CUDA:
        cfg.device_map = None  # on several ranks it would name a GPU
    trainer, *_ = setup_model_and_trainer(cfg, TrainDatasetMeta(Dataset.from_list(job.rows), None, len(job.steps)))

    def collate(rows: list[Row]) -> Any:
        if job.beta:
            return trainer.data_collator(rows)
        if not job.options.packed:
            return trainer.data_collator([row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows])
        batch = trainer.data_collator([[row | {"position_ids": list(range(len(row["input_ids"])))} for row in rows]])
        batch.pop("attention_mask", None)  # as its data loader does: the positions mark the samples' bounds
        return batch

    feed.train(trainer, job, collate)


if __name__ == "__main__":
    main(Job.read(sys.argv[1]))
