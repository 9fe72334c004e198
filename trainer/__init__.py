"""Espalier: fine-tuning that computes every shared prefix once."""
