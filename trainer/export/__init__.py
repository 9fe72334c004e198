"""Adapters and whole models that PEFT, Transformers and vLLM load."""
