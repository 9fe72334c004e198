"""`trainer report`: one HTML page for one or more runs."""

from collections.abc import Sequence
from pathlib import Path

from trainer.cli import command_parser
from trainer.errors import UserError
from trainer.utils.terminal import show


def main(argv: Sequence[str]) -> None:
    parser = command_parser("report", overrides=False)
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN_OR_STATE_FILE",
        help="a run folder, or a trainer_state.json or training_metrics.json from any trainer",
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE.html")
    arguments = parser.parse_intermixed_args(argv)
    output = arguments.output.expanduser()
    if output.suffix.lower() not in (".html", ".htm"):  # `-o runs/*.json` must not overwrite a log
        raise UserError(f"-o {output}: the report is a web page. Give a name that ends in .html.")

    from trainer.metrics.report.page import write_report

    for name, run in write_report([path.expanduser() for path in arguments.runs], output).items():
        for line in [f"{found.text} {found.advice}" for found in run.findings()] or ["No findings."]:
            show(f"{name}: {line}")
    show(f"Wrote {output}")
