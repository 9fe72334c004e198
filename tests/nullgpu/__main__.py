"""Runs Python on a GPU that computes nothing. All after the options goes to Python, as in `-m trainer train`."""

import argparse
import os
import sys

from tests.nullgpu import CARDS, Unavailable, environment


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.nullgpu", description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--card", choices=CARDS, help="h100 by default")
    parser.add_argument("--count", type=int, help="how many cards")
    parser.add_argument("--name", help="the card's name, in place of its own")
    parser.add_argument("--memory-mib", type=int, help="the card's memory, in place of its own")
    parser.add_argument("--driver", help="such as 570.86.15, which is too old for CUDA 13")
    parser.add_argument("--all-configs", action="store_true", help="compile every autotuning configuration")
    # Python's arguments may look like these, so ours end at the first word that is not a long option or its value.
    arguments, ours = sys.argv[1:], []
    while arguments and arguments[0].startswith("--"):
        ours.append(option := arguments.pop(0))
        if arguments and "=" not in option and option not in ("--all-configs", "--help"):
            ours.append(arguments.pop(0))
    try:
        os.execve(sys.executable, [sys.executable, *arguments], environment(**vars(parser.parse_args(ours))))
    except Unavailable as reason:
        sys.exit(str(reason))


main()
