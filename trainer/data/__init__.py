"""Files -> rows -> chats -> rendered samples -> the cache -> steps."""

from trainer.data.corpus import Corpus, Serving, load_corpus
from trainer.data.steps import Steps

__all__ = ["Corpus", "Serving", "Steps", "load_corpus"]
