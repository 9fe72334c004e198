"""Hydra's sweeps: `optim.lr=1e-4,2e-4` becomes one list of overrides for each run."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from trainer.config.compose import load_config
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.utils.files import digest

LONGEST_LABEL = 100


def quoted(text: str) -> str:
    """An override's value that Hydra reads as exactly this text."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(literal, Quote.single).with_quotes()


def expand_sweep(overrides: Sequence[str], config_dir: str | None = None) -> list[list[str]]:
    """Every combination's overrides. Runs that would share a folder are named after their swept values."""
    choices = [_choices(override) for override in overrides]
    runs = [list(run) for run in itertools.product(*choices)]
    configs = [load_config(run, config_dir) for run in runs]
    if len({config.run_dir.resolve() for config in configs}) == len(runs):
        return runs
    labels = [_label([value for value, among in zip(run, choices, strict=True) if len(among) > 1]) for run in runs]
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise UserError(f"The sweep holds the run {repeated[0]} twice. Remove the repeated value.")
    return [run + _own_folder(config, label) for run, config, label in zip(runs, configs, labels, strict=True)]


def _choices(text: str) -> list[str]:
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException:
        return [text]  # composing it explains the mistake
    if not override.is_sweep_override():
        return [text]
    if override.is_discrete_sweep() and override.value_type != ValueType.GLOB_CHOICE_SWEEP:
        values = [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if values:
            return values
    raise UserError(f"Cannot sweep over '{text}'. List the values, as in KEY=1,2,3 or 'KEY=range(1,4)'.")


def _label(swept: list[str]) -> str:
    """A file name that depends only on the swept values, so the same sweep again resumes its runs."""
    text = "-".join(override.lstrip("+").replace("=", "_", 1) for override in swept)
    plain = re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII)[:LONGEST_LABEL]
    return plain if plain == text else f"{plain}-{digest(text)[:8]}"


def _own_folder(config: Config, label: str) -> list[str]:
    overrides = [f"run.name={quoted(f'{config.run_name}-{label}')}"]
    if config.run.dir:
        overrides.append(f"run.dir={quoted(str(config.run_dir / label))}")
    return overrides
