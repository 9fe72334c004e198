import sys

if not sys.flags.safe_path:
    del sys.path[0]  # `python -m` puts the working folder first, where a datasets.py would shadow the library

from trainer.cli import main

main()
