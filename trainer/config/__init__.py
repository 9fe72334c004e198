"""Hydra overrides in, a checked `Config` out. Nothing here imports torch, so mistakes show at once."""

from trainer.config.compose import dump_config, load_config
from trainer.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
