# @package _global_
# Llama-3.3-70B with LoRA on reasoning traces. Four GPUs of 80 GB.
defaults:
  - override /model: llama3_3_70b
  - override /data: reasoning

data:
  max_length: 16384
  eval_fraction: 0.05
optim:
  lr: 1.0e-4
  warmup_steps: 5
train:
  batch_size: 64
eval:
  every_steps: 15
plan:
  gpu: h100
  gpus: 4
slurm:
  nodes: 1
  gpus_per_node: 4
