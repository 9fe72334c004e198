"""The memory and cost model, and the settings that follow from it."""

from trainer.planner.settings import Settings, Workload, choose_settings

__all__ = ["Settings", "Workload", "choose_settings"]
