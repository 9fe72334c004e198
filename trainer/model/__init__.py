"""Transformers' models, made to read forests."""
