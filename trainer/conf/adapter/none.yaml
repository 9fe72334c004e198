# @package _global_
adapter:
  name: none
optim:
  lr: 1.0e-5
