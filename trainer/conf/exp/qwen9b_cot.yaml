# @package _global_
# Qwen3.5-9B with LoRA on reasoning traces. One GPU of 24 GB or more.
defaults:
  - override /model: qwen3_5_9b
  - override /data: reasoning

data:
  max_length: 4096
  eval_fraction: 0.1
optim:
  lr: 4.0e-5
  warmup_steps: 5
  schedule: cosine
train:
  batch_size: 64
  epochs: 1
eval:
  every_steps: 15
checkpoint:
  every_steps: 15
