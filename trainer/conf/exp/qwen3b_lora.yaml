# @package _global_
# Qwen2.5-3B-Instruct with LoRA on reasoning traces. One GPU of 16 GB or more.
defaults:
  - override /model: qwen2_5_3b
  - override /data: reasoning

data:
  eval_fraction: 0.05
optim:
  warmup_steps: 10
eval:
  every_steps: 25
