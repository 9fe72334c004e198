"""`trainer plan`: whether a job fits, with no GPU and no weights."""

import json
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.cli import command_parser
from trainer.config import Config, load_config
from trainer.config.plan import size_in_bytes
from trainer.resources import environment
from trainer.utils.gpus import GPUS, nearest_pcie_gpu
from trainer.utils.terminal import for_terminal

if TYPE_CHECKING:
    from trainer.planner import Workload

QUICK_BYTES = 2**22  # data up to this size is tokenized without being asked for


def main(argv: list[str]) -> None:
    parser = command_parser("plan")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--data", action="store_true", help="read the data even if it is large or on the hub")
    args = parser.parse_intermixed_args(argv)
    config = load_config(args.overrides, args.config_dir)
    environment.configure(config)

    from trainer.planner.report import plan
    from trainer.resources.hub import model_folder
    from trainer.training.assembly import default_precision, settle_precision
    from trainer.training.inheritance import preview

    if config.plan.gpu == "cpu":
        settle_precision(config, default_precision())
    config = preview(config)
    folder = model_folder(config, weights=False)
    report = plan(config, folder, _read_data(config) if args.data or _is_quick(config, folder) else None)
    print(json.dumps(report, indent=2) if args.json else for_terminal("\n".join(_lines(report, config))))


def _is_quick(config: Config, folder: Path) -> bool:
    from trainer.data.read.sources import dataset_repo, locate

    sources = config.data.train_sources + config.data.eval_sources
    if config.data.path is None or not any(folder.glob("tokenizer*")):
        return False
    if any(dataset_repo(source, config.cache_dir) for source in sources):
        return False
    files = [
        file
        for number, source in enumerate(sources)
        for file in locate(source, config.cache_dir, evaluation=number >= len(config.data.train_sources))
    ]
    return sum(file.stat().st_size for file in files) <= QUICK_BYTES


def _read_data(config: Config) -> Workload:
    from trainer.data import Steps, load_corpus
    from trainer.training.step import workload

    corpus = load_corpus(config)
    return workload(corpus, Steps(corpus, config))


def _lines(report: dict[str, Any], config: Config) -> Iterator[str]:
    host = report["host_gib"]
    device = f"{report['peak_gib']:.1f} GiB a rank; {report['limit_gib']:.1f} of {report['capacity_gib']:.1f} are safe."
    short = f"A node needs {host['node']:,.0f} GiB of host memory, and has {host['limit']:,.0f}."
    verdict = f"{'Fits' if report['fits'] else 'Does not fit'} on {report['gpus']} x {report['gpu']}"
    if report["fits_host"]:
        yield f"{verdict}: {device}"
    else:
        yield f"{verdict}. {short} The device {'has room' if report['fits_device'] else 'is too small too'}: {device}"
    yield ""
    yield from (f"  {part:<12}{size:7.1f} GiB" for part, size in report["parts_gib"].items())
    yield ""
    yield from _details(report, config)
    if not report["fits"]:
        yield "\nEach of these would fit:" if report["would_fit"] else "\nNo single change makes it fit."
        for way in report["would_fit"]:
            yield f"  {' '.join(way['overrides'])}  ({way['peak_gib']:.1f} GiB; host {way['host_gib']:,.0f} GiB a node)"


def _details(report: dict[str, Any], config: Config) -> Iterator[str]:
    settings, data, host, disk, guess = (report[k] for k in ("settings", "data", "host_gib", "disk_gib", "estimate"))
    yield (
        f"Settings: parallel={settings['engine']} packing.tokens={settings['tokens']} "
        f"parallel.recompute={settings['recompute']} "
        f"parallel.offload_activations={'on' if settings['offload_activations'] else 'off'} "
        f"(the model has {report['blocks']} blocks)"
    )
    if (in_budget := settings["recompute_in_budget"]) not in (None, settings["recompute"]):
        yield f"That is for the longest sample. Left on auto, a full micro-batch recomputes {in_budget} blocks."
    if data:
        yield f"Data: the longest sample has {data['longest']:,} tokens; {data['shared']:.0%} of a step's are shared."
    else:
        hint = " --data reads it." if config.data.path else ""
        yield f"Data: not read, so every sample is taken to have data.max_length={config.data.max_length} tokens.{hint}"
    if (context := report["model_context"]) and report["longest"] > context:
        yield (
            f"Warning: {report['longest']:,} tokens are beyond the model's context of {context:,}. "
            "Lower data.max_length, or use a model with a longer context."
        )
    if report["unpacked"]:
        yield f"Activations are a rough bound. The model runs one sample at a time: {report['unpacked']}."
    source = report["host_limit_from"] or (
        "this machine's" if report["gpu"] == "cpu" else "assumed; set plan.host_memory to your node's"
    )
    node = f"{host['node']:.1f} GiB a node, of {host['limit']:.0f}"
    yield f"Host memory: {host['rank']:.1f} GiB a rank, {node} ({source})."
    yield (
        f"Disk: {disk['checkpoints']:.1f} GiB for checkpoints ({disk['checkpoint']:.1f} each), "
        f"{disk['export']:.1f} for the export, {disk['base_model']:.1f} for the base model."
    )
    if report["fits"] and report["gpu"] != "cpu":
        rates = "data-sheet rates"
        if report["gpu"] not in GPUS:
            rates = f"the rates of the {nearest_pcie_gpu(size_in_bytes(report['gpu'])).key}, with no NVLink"
        run = f", {timedelta(seconds=round(3600 * guess['run_hours']))} for the run" if guess["run_hours"] else ""
        yield f"Time (an estimate, from {rates}): {guess['step_seconds']:.1f} s a step{run}."
