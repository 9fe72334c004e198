"""Stock Transformers + PEFT set-up, for the plain loop and TRL."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from bench.peers.job import Job


def load_model(job: Job) -> Any:
    """Trained weights are fp32, and frozen ones bf16 unless the job is in fp32."""
    dtype = torch.bfloat16 if job.lora and not job.options.fp32 else torch.float32
    options = {"dtype": dtype, "attn_implementation": job.options.attention}
    if job.random:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), **options)
    else:
        model = AutoModelForCausalLM.from_pretrained(job.model, **options)
    if job.options.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.options.compiled:
        for block in model.model.layers:
            block.compile(dynamic=True)
    return get_peft_model(model, LoraConfig(**job.lora)) if job.lora else model
