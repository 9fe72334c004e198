# @package _global_
# Llama-3.3-70B, every weight. 32 GPUs of 80 GB, or 16 with parallel.offload=optimizer.
defaults:
  - override /model: llama3_3_70b
  - override /data: reasoning
  - override /adapter: none

data:
  max_length: 8192
  eval_fraction: 0.05
optim:
  lr: 5.0e-6
  warmup_steps: 5
train:
  batch_size: 256
eval:
  every_steps: 15
plan:
  gpu: h100
  gpus: 32
slurm:
  nodes: 4
  gpus_per_node: 8
