# @package _global_
objective:
  name: dpo
optim:
  lr: 5.0e-6
