"""Starts one trainer on one workload, and reads back what it did."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from bench.comparison.workloads import Plan
from bench.peers.job import Job, Options, Step
from trainer.resources.environment import NO_TELEMETRY

ROOT = Path(__file__).parents[2]
PEERS = {"axolotl": "with_axolotl", "trl": "with_trl", "plain": "plain"}
KEEP_FREED = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_THRESHOLD_": str(2**25)}

Result = dict[str, Any]


class Failed(Exception):
    """A trainer did not finish its steps."""

    def __init__(self, log: Path, code: int) -> None:
        errors = re.findall(r"(?m)^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|error)\b.*)", log.read_text("latin1"))
        cause = errors[0].strip()[:200] if errors else f"exit code {code}"
        super().__init__(f"{cause} (see {log})")


@dataclass(frozen=True)
class Runner:
    work: Path
    axolotl_python: Path
    threads: int  # over all ranks
    cuda: bool
    fp32: bool = False  # the peers' precision

    @property
    def tuned(self) -> Path:
        return self.work / f"tuned-{'fp32' if self.fp32 else 'bf16'}.json"

    def compile_cache(self, trainer: str) -> Path:
        return self.work / "compiled" / trainer

    def peer(self, name: str, plan: Plan, options: Options, steps: list[Step]) -> Result:
        folder, config = self._fresh(name, plan), plan.config
        options = replace(options, fp32=True, autocast=False) if self.fp32 else options
        lora = {"r": config.adapter.rank, "lora_alpha": config.adapter.alpha, "target_modules": "all-linear"}
        job = Job(
            folder=str(folder),
            model=str(plan.model),
            lora=None if config.adapter.name == "none" else lora,
            beta=config.objective.beta if plan.dpo else None,
            lr=config.optim.lr,
            options=options,
            steps=steps,
        )
        (folder / "job.json").write_text(json.dumps(asdict(job)))
        began, command = time.time(), [f"bench.peers.{PEERS[name]}", str(folder / "job.json")]
        with (
            (folder / "log").open("wb") as log,
            self._started(
                name, plan.ranks, command, log.fileno(), KEEP_FREED if options.keeps_freed else {}
            ) as process,
        ):
            code = process.wait()
        ranks = [list(map(json.loads, path.read_bytes().splitlines())) for path in sorted(folder.glob("rank*.jsonl"))]
        if [len(entries) for entries in ranks] != [len(steps)] * plan.ranks:
            raise Failed(folder / "log", code)
        by_step = list(zip(*ranks, strict=True))
        return {
            "seconds": [max(entry["seconds"] for entry in step) for step in by_step],
            "losses": [entry["loss"] for entry in ranks[0]],
            "grad_norms": [entry["grad_norm"] for entry in ranks[0]],
            "rss_gib": max(sum(entry["rss_gib"] for entry in step) for step in by_step),
            "device_gib": max(entry["device_gib"] or 0 for entry in by_step[-1]),
            "first_step": ranks[0][0]["ended"] - began,
            "settings": asdict(options),
        }

    def espalier(self, plan: Plan) -> Result:
        """The whole run is configured, since `auto` settings depend on its length, and stopped by a signal."""
        folder, count = self._fresh("espalier", plan), len(plan.steps)
        with self._watched(plan, folder) as (process, progress):
            first_step, stopping = None, False
            for step, seconds in progress:
                first_step = first_step or seconds
                if step >= count - 1 and not stopping:
                    time.sleep(0.2)  # into the last step that is needed, which it finishes before it stops
                    process.terminate()
                    stopping = True
            code = process.wait()
        state = folder / "run/trainer_state.json"
        history = json.loads(state.read_bytes())["log_history"] if state.exists() else []
        entries = [entry for entry in history if "loss" in entry][:count]
        if len(entries) < count:
            raise Failed(folder / "log", code)
        if entries[-1]["tokens/trainable"] != sum(plan.targets):
            raise RuntimeError(f"Espalier trained other targets than the peers are given. See {state}.")
        for checkpoint in folder.glob("run/checkpoint-*"):
            shutil.rmtree(checkpoint)
        metrics = json.loads((folder / "run/training_metrics.json").read_bytes())
        return {
            "seconds": [entry["time/step"] for entry in entries],
            "losses": [entry["loss"] for entry in entries],
            "grad_norms": [entry["grad_norm"] for entry in entries],
            "rss_gib": max(sum(e[f"memory/rank{r}/host_rss (GiB)"] for r in range(plan.ranks)) for e in entries),
            "device_gib": max(entry.get("memory/max_allocated (GiB)", 0) for entry in entries),
            "first_step": first_step,
            "settings": metrics["settings"],
        }

    def espalier_cold_start(self, plan: Plan) -> float:
        """Seconds to the end of the first step, with an empty compile cache. That leaves the cache warm."""
        shutil.rmtree(self.compile_cache(f"espalier-{plan.name}"), ignore_errors=True)
        folder = self._fresh("espalier", plan)
        with self._watched(plan, folder) as (process, progress):
            for _, seconds in progress:
                return seconds
            raise Failed(folder / "log", process.wait())

    @contextmanager
    def _watched(self, plan: Plan, folder: Path) -> Iterator[tuple[psutil.Popen, Iterator[tuple[int, float]]]]:
        """Espalier on a terminal, where it shows every step. Gives each step's number and the seconds since launch."""
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 120))
        began, command = time.time(), ["trainer", "train", *plan.overrides, f"run.dir={folder / 'run'}"]
        with (
            open(ours, "rb", buffering=0) as terminal,
            (folder / "log").open("wb", buffering=0) as log,
            self._started(f"espalier-{plan.name}", plan.ranks, command, theirs, {}) as process,
        ):
            os.close(theirs)

            def progress() -> Iterator[tuple[int, float]]:
                with suppress(OSError):  # how a terminal says that its last user has gone
                    while text := terminal.read(1 << 16):
                        log.write(text)
                        for step in re.findall(rb"\r([1-9]\d*)/%d " % plan.total_steps, text):
                            yield int(step), time.time() - began

            yield process, progress()

    @contextmanager
    def _started(
        self, trainer: str, ranks: int, module: list[str], output: int, variables: dict[str, str]
    ) -> Iterator[psutil.Popen]:
        command = [str(self.axolotl_python) if trainer == "axolotl" else sys.executable, "-m"]
        if ranks > 1:
            command += ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
            command += ["--shutdown-timeout=600", "-m"]
        environment = NO_TELEMETRY | {
            "AXOLOTL_DO_NOT_TRACK": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": str(max(self.threads // ranks, 1)),
            "CUDA_VISIBLE_DEVICES": ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:ranks]),
            "TORCHINDUCTOR_CACHE_DIR": str(self.compile_cache(trainer)),
            "TRITON_CACHE_DIR": str(self.compile_cache(trainer) / "triton"),
        }
        if trainer in PEERS:
            environment["HF_HUB_OFFLINE"] = "1"  # the model is a folder by now
            environment["ACCELERATE_USE_CPU"] = str(not self.cuda)  # else Axolotl's CPU ranks each train alone
        process = psutil.Popen(
            command + module,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=ROOT,
            env=os.environ | environment | variables,
        )
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()

    def _fresh(self, trainer: str, plan: Plan) -> Path:
        folder = self.work / "runs" / f"{plan.name}-{trainer}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder
