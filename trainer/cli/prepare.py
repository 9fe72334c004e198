"""`trainer prepare`: everything that needs a network or many cores, done before the job."""

import logging

from trainer.cli import command_parser
from trainer.config import load_config
from trainer.errors import UserError
from trainer.resources import environment
from trainer.training.inheritance import has_begun, run_heritage, with_heritage
from trainer.utils.terminal import show

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = command_parser("prepare")
    parser.add_argument("--update", action="store_true", help="move the pins to the hub's newest commits")
    args = parser.parse_intermixed_args(argv)
    config = load_config(args.overrides, args.config_dir)
    environment.configure(config)

    from trainer.data import load_corpus
    from trainer.data.read.sources import dataset_repo
    from trainer.resources import hub

    def pin(*repos: hub.Repo | None) -> None:
        for repo in dict.fromkeys(filter(None, repos)):
            show(f"The {repo.kind} {repo.id} is pinned to {repo.commit(args.update)}.")

    if starts := config.train.init_from and not has_begun(config):  # a resumed run has its own weights
        pin(hub.start_repo(config))
    config = with_heritage(config, run_heritage(config))
    sources = config.data.train_sources + config.data.eval_sources
    pin(hub.model_repo(config), *(dataset_repo(source, config.cache_dir) for source in sources))
    # The data first: a bad row should not wait for the weights to download.
    show(*load_corpus(config).describe())
    show(f"Model: {hub.model_folder(config)}")
    if starts:
        show(f"Starting weights: {hub.start_folder(config)}")
    if kernel := hub.kernel_repo(config):
        try:
            show(f"The kernel {kernel.id} is pinned to {kernel.commit(args.update)}.")
            show(f"FlashAttention-3: {hub.kernel_folder(kernel)}")
        except UserError as error:
            if config.kernels.attention != "auto":
                raise
            log.warning("%s Without it, a job on Hopper GPUs uses flash-attn-4.", error)
    show(f"Ready. With the same settings and {config.cache_dir}, a job needs no network.")
