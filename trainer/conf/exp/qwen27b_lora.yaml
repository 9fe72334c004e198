# @package _global_
# Qwen3.5-27B with LoRA on reasoning traces. One GPU of 80 GB.
defaults:
  - override /model: qwen3_5_27b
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
  gpus: 1
slurm:
  nodes: 1
  gpus_per_node: 1
