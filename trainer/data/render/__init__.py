"""Chats to tokens: each assistant turn in the context that it has at inference."""

from trainer.data.render.options import RenderOptions
from trainer.data.render.renderer import Renderer
from trainer.data.render.turns import Turn, merge_turns

__all__ = ["RenderOptions", "Renderer", "Turn", "merge_turns"]
