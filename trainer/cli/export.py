"""`trainer export`"""

from pathlib import Path

from trainer.cli import command_parser
from trainer.utils.terminal import printable

WRITTEN = {"adapter": "adapter", "merged": "merged model", "full": "model"}


def main(argv: list[str]) -> None:
    parser = command_parser("export", overrides=False)
    parser.add_argument("source", type=Path, metavar="RUN_OR_CHECKPOINT", help="a run stands for its newest checkpoint")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    parser.add_argument("--merge", action="store_true", help="add the adapter to the base, and write a whole model")
    parser.add_argument("--base", type=Path, metavar="FOLDER", help="the base model, if it has moved since training")
    args = parser.parse_args(argv)

    from trainer.checkpoint.store import open_checkpoint
    from trainer.export.write import export, kind_of

    base = args.base and args.base.expanduser().absolute()
    checkpoint = open_checkpoint(args.source)
    export(checkpoint, args.out, args.merge, base)
    what = WRITTEN[kind_of(checkpoint, args.merge)]
    print(printable(f"The {what} of step {checkpoint.step} is in {args.out}. Its README.md says how to serve it."))
