"""A job's batch script, and its submission."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.config import Config, load_config
from trainer.slurm.commands import call
from trainer.utils.credentials import holds_credential, masked_text
from trainer.utils.interpreter import module_command
from trainer.utils.terminal import printable

CHAIN_VARIABLE = "ESPALIER_CHAINED_JOB"  # this job's place in its chain, from 1; only these scripts set it
MEMORY_VARIABLE = "ESPALIER_PLANNED_MEMORY"  # for the next job of a chain, which is submitted without planning
OVERRIDE_VARIABLE = "ESPALIER_OVERRIDE_{}"


@dataclass(frozen=True)
class Request:
    """A run as the user asked for it: the overrides go to every job word for word."""

    overrides: list[str]
    config_dir: str | None
    config: Config
    planned_memory: str | None = None

    @classmethod
    def load(cls, overrides: Sequence[str], config_dir: str | None) -> Request:
        if config_dir := config_dir or os.environ.get("ESPALIER_CONFIG_DIR"):
            config_dir = str(Path(config_dir).expanduser().absolute())
        return cls(list(overrides), config_dir, load_config(overrides, config_dir))

    @property
    def arguments(self) -> list[str]:
        return [*([f"--config-dir={self.config_dir}"] if self.config_dir else []), *self.overrides]

    def options(self) -> list[str]:
        """sbatch's options. Of two with one name the later wins, so `slurm.options` comes last."""
        slurm = self.config.slurm
        values = {
            "job-name": "".join(c if c.isprintable() and c != " " else "_" for c in masked_text(self.config.run_name)),
            "account": slurm.account,
            "partition": slurm.partition,
            "qos": slurm.qos,
            "time": slurm.time,
            "nodes": slurm.nodes,
            "ntasks-per-node": 1,
            "gpus-per-node": slurm.gpus_per_node and f"{slurm.gpu_type or ''}:{slurm.gpus_per_node}".lstrip(":"),
            "cpus-per-task": slurm.cpus_per_gpu * max(slurm.gpus_per_node, 1),
            "mem": None if slurm.memory == "default" else slurm.memory or self.planned_memory,
            "export": "ALL",
            "open-mode": "append",
        }
        requeue = "--requeue" if slurm.requeue else "--no-requeue"
        return [*(f"--{name}={value}" for name, value in values.items() if value), requeue, *slurm.options]

    @property
    def withheld(self) -> dict[str, str]:
        """The arguments that hold credentials, by the variables that carry them. SLURM keeps and shows scripts."""
        return {OVERRIDE_VARIABLE.format(n): word for n, word in enumerate(filter(holds_credential, self.arguments), 1)}

    def script(self, place: int = 1) -> str:
        """Without credentials: `submit` gives sbatch those in its arguments and its environment."""
        variables = {word: f'"${{{name}:?}}"' for name, word in self.withheld.items()}
        command = [variables.get(word) or _quote(word) for word in module_command("trainer.slurm", *self.arguments)]
        lines = [
            "#!/bin/bash",
            *(_directive(option) for option in self.options() if not holds_credential(option)),
            f"cd {_quote(os.getcwd())} || exit",
            f"export {CHAIN_VARIABLE}={place}",
            f"export {MEMORY_VARIABLE}={shlex.quote(self.planned_memory or '')}",
            f"exec {' '.join(command)}",
        ]
        return "\n".join(lines) + "\n"

    def submit(self, place: int = 1, after: str | None = None) -> str:
        """Queue the job and return its id."""
        # Given again as arguments, since SBATCH_ACCOUNT and its like would outrank the script's lines.
        options = [*self.options(), *([f"--dependency=afterany:{after}"] if after else [])]
        answer = call("sbatch", "--parsable", *options, text=self.script(place), variables=self.withheld)
        return answer.splitlines()[-1].split(";")[0]


def _quote(word: str) -> str:
    """For bash, with control characters spelled out, as `--print` shows the script on a terminal."""
    return shlex.quote(word) if word.isprintable() else "$'" + "".join(f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def _directive(option: str) -> str:
    # sbatch reads these lines itself, with rules that are not the shell's.
    option = printable(" ".join(option.splitlines()))
    name, _, value = option.partition("=")
    if re.search(r"""[\s#"'\\]""", value):
        option = name + '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {option}"
