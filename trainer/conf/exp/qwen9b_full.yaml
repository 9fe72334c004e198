# @package _global_
# Qwen3.5-9B, every weight, on reasoning traces. Four GPUs of 80 GB.
defaults:
  - override /model: qwen3_5_9b
  - override /data: reasoning
  - override /adapter: none

data:
  max_length: 16384
  eval_fraction: 0.05
optim:
  lr: 7.0e-6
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
