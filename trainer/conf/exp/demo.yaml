# @package _global_
# About a minute on two CPU cores.
defaults:
  - override /model: smollm2_135m
  - override /data: demo

optim:
  lr: 1.0e-3
  warmup_steps: 2
train:
  batch_size: 8
  max_steps: 20
eval:
  every_steps: 10
