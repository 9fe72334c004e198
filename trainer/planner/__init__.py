"""The memory and cost model, and the settings that follow from it."""

from trainer.planner.memory import Settings
from trainer.planner.settings import choose_settings, given_settings
from trainer.planner.workload import Workload

__all__ = ["Settings", "Workload", "choose_settings", "given_settings"]
