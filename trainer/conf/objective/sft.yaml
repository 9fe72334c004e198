name: sft
