"""`slurm.python` for tests of a job's decisions: the real node, with ranks that act out PLAN and import no torch.

PLAN has one word for each start of the run. A rank leaves a record of each start in records/.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from trainer.distributed.stopping import STOPPED_EXIT_CODE, StopRequests
from trainer.slurm import node


def rank(arguments):
    me, records = os.environ["RANK"], Path("records")
    records.mkdir(exist_ok=True)
    start = len(list(records.glob(f"*-{me}.json")))
    act = os.environ["PLAN"].split()[start]
    config = SimpleNamespace(slurm=SimpleNamespace(margin_seconds=0))
    with StopRequests(config) as stops:
        (records / me).write_text(json.dumps({"arguments": arguments, "env": dict(os.environ)}))
        (records / me).rename(records / f"{start}-{me}.json")
        while act == "wait" and not stops.reason(0):
            time.sleep(0.05)
        while Path("slow-disk").exists():
            time.sleep(0.05)
        if act == "deadline":  # a step that is longer than the time limit
            assert "time limit" in stops.reason(61) and not stops.reason(0)
        if act in ("wait", "deadline"):
            Path(f"outputs/run/checkpoint-{start + 1}/rank{me}").mkdir(parents=True)
    if act == "crash" and me == "0":
        return 1
    return 0 if act == "finish" else STOPPED_EXIT_CODE


if __name__ == "__main__":
    if sys.argv[1:5] == ["-P", "-m", "trainer", "train"]:
        sys.exit(rank(sys.argv[5:]))
    assert sys.argv[1:4] == ["-P", "-m", "trainer.slurm.node"]
    popen = node.subprocess.Popen
    node.subprocess.Popen = lambda command, **options: popen([command[0], __file__, *command[1:]], **options)
    node._host_store = lambda: None
    sys.exit(node.main(int(sys.argv[4]), sys.argv[5:]))
