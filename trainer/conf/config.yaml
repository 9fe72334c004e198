# Defaults come from the schema (trainer/config); each group below changes only what it names.
defaults:
  - schema
  - model: null
  - data: null
  - optim: adamw
  - adapter: null
  - packing: tree
  - parallel: auto
  - objective: sft
  - _self_
