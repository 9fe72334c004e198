# @package _global_
# Llama-3.3-70B with LoRA on 4-bit weights. Two GPUs of 48 GB.
defaults:
  - override /model: llama3_3_70b
  - override /data: reasoning
  - override /adapter: qlora

data:
  max_length: 16384
  eval_fraction: 0.05
optim:
  lr: 1.0e-4
  warmup_steps: 5
train:
  batch_size: 32
eval:
  every_steps: 50
plan:
  gpu: 48GB
  gpus: 2
slurm:
  nodes: 1
  gpus_per_node: 2
