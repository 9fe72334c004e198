import signal
import subprocess
import sys
import time

import pytest

from trainer.config import load_config
from trainer.distributed.stopping import SIGNALS, StopRequests

PRELUDE = """
import multiprocessing, signal, sys, time
from trainer.distributed import stopping
from trainer.config import Config
stops = stopping.StopRequests(Config())
"""


def run(code):
    return subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_becomes_a_reason_and_the_handlers_come_back(number, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    before = [signal.getsignal(each) for each in SIGNALS]
    with StopRequests(load_config()) as stops:
        assert stops.reason(1e9) is None
        signal.raise_signal(number)
        assert stops.reason(0) == f"{number.name} was received"
    assert [signal.getsignal(each) for each in SIGNALS] == before


def test_the_margin_grows_with_the_time_that_a_step_and_a_save_need(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 1000))
    stops = StopRequests(load_config(["slurm.margin_seconds=300"]))
    assert stops.reason(500) is None
    assert "time limit" in stops.reason(701)


def test_a_second_ctrl_c_stops_at_once_but_an_echo_of_the_first_does_not():
    done = run("""
with stops:
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)
    print("saving", flush=True)
    stopping.ECHO_SECONDS = 0
    signal.raise_signal(signal.SIGINT)
    print("still here")
""")
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "saving\n")


def test_a_held_back_signal_arrives_and_forked_workers_can_still_be_ended():
    done = run("""
signal.pthread_sigmask(signal.SIG_BLOCK, stopping.SIGNALS)
signal.raise_signal(signal.SIGUSR1)
with stops:
    worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
    worker.start()
    worker.join()
    print(stops.reason(0), worker.exitcode, "torch" in sys.modules)
""")
    assert done.stdout == "SIGUSR1 was received -15 False\n", done.stderr


def test_a_launchers_repeated_signal_does_not_kill_a_rank_that_has_saved():
    done = run("""
signal.pthread_sigmask(signal.SIG_BLOCK, stopping.SIGNALS)
with stops:
    signal.raise_signal(signal.SIGTERM)
signal.raise_signal(signal.SIGTERM)
sys.exit(stopping.STOPPED_EXIT_CODE)
""")
    assert done.returncode == 75
