"""The comparison's own logic: what peers are given, how they are tuned, and what the table claims."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from bench.comparison.table import table
from bench.comparison.tuning import remembered, search
from bench.comparison.workloads import arrange, length, peer_rows, target_count
from bench.peers.job import Options
from trainer.data.sample import Record, Sample
from trainer.errors import UserError


def record(*samples):
    parts = [Sample(np.array(tokens, np.int32), np.array(trained, bool)) for tokens, trained in samples]
    return Record(parts, "data", "data.jsonl:3", 0)


def result(trainer, seconds, **changes):
    return {
        "workload": "cot",
        "trainer": trainer,
        "machine": "one machine",
        "identity": "the same steps",
        "ranks": 2,
        "targets": [100, 200, 400, 600],
        "seconds": seconds,
        "losses": [2.0],
        "grad_norms": [1.0],
        "rss_gib": 1.0,
        "device_gib": 0,
        "first_step": 5,
        "settings": {},
        "notes": [],
    } | changes


def test_peers_get_the_same_tokens_and_targets():
    both = record(([5, 6, 7], [0, 0, 1]), ([5, 6, 8, 9], [0, 0, 1, 1]))
    assert peer_rows([both], dpo=False) == [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": [5, 6, 8, 9], "labels": [-100, -100, 8, 9]},
    ]
    assert peer_rows([both], dpo=True) == [{"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8, 9]}]
    assert [sum(map(target_count, peer_rows([both], dpo))) for dpo in (False, True)] == [3, 3]
    with pytest.raises(UserError, match=r"data\.jsonl:3"):
        peer_rows([record(([5, 6, 7], [0, 0, 1]), ([5, 4, 8], [0, 0, 1]))], dpo=True)


def test_a_step_is_sorted_and_dealt_evenly():
    rows = [{"labels": [0] * size} for size in (3, 6, 1, 4, 2, 5)]
    lengths = [[list(map(length, micro)) for micro in share] for share in arrange(rows, ranks=2, size=2)]
    assert lengths == [[[6, 3], [2]], [[5, 4], [1]]]
    with pytest.raises(UserError, match="do not divide"):
        arrange(rows[1:], ranks=2, size=2)


def test_tuning_keeps_only_real_gains():
    def trial(options, sizes):
        by_size = {1: 90, 2: 100, 4: 130 if options.packed else 80}
        return [by_size[size] * (1.01 if options.rounded else 1) * (not options.compiled) for size in sizes]

    assert search(Options(), ["packed", "rounded", "compiled"], [1, 2, 4], trial) == Options(rows=4, packed=True)


def test_an_untuned_workload_takes_only_exact_settings_from_cot(tmp_path):
    path, best = tmp_path / "tuned.json", Options(rows=4, packed=True, compiled=True)
    path.write_text(json.dumps({"trl": {"cot": asdict(best)}}))
    assert remembered(path, "cot", "trl", cuda=False) == (best, True)
    assert remembered(path, "hybrid", "trl", cuda=False) == (Options(rows=4), False)


def test_the_ratio_is_of_medians_after_the_warm_up_against_the_fastest_peer():
    older, ours = result("espalier", [1, 9, 9, 9]), result("espalier", [50, 1, 1, 1])
    text = table([older, result("trl", [1, 4, 8, 12]), result("plain", [1, 2, 2.5, 3]), ours])
    assert "| cot | espalier | 200 (100-300) |" in text
    assert "| cot | trl | 25 (25-25) | 8.00x |" in text
    assert "cot: 2.50x the fastest peer, plain" in text


@pytest.mark.parametrize(
    "change",
    [{"losses": [2.1]}, {"grad_norms": [2.0]}, {"identity": "other"}, {"machine": "other"}, {"failed": "no memory"}],
)
def test_no_ratio_is_claimed_for_other_work(change):
    text = table([result("espalier", [1] * 4), result("plain", [2] * 4, **change)])
    assert "| cot | plain |" in text
    assert "2.00x" not in text
