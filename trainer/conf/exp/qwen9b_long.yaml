# @package _global_
# Qwen3.5-9B with LoRA on samples of up to 65,536 tokens. One GPU of 80 GB.
defaults:
  - override /model: qwen3_5_9b

data:
  # Questions about long documents, answered with reasoning by Qwen3-32B, from Hugging Face's SmolTalk2.
  path:
    - path: HuggingFaceTB/smoltalk2
      subset: SFT
      split: LongAlign_64k_Qwen3_32B_yarn_131k_think
      limit: 1000
  max_length: 65536
  eval_fraction: 0.05
optim:
  lr: 1.0e-4
  warmup_steps: 5
train:
  batch_size: 16
eval:
  every_steps: 15
plan:
  gpu: h100
  gpus: 1
slurm:
  nodes: 1
  gpus_per_node: 1
