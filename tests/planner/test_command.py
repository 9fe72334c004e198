import json

import pytest

from bench.shapes import save_shape
from tests import tiny
from trainer.cli import main
from trainer.cli import plan as plan_command


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.resources.environment.configure", lambda config: None)

    def run(*arguments):
        capsys.readouterr()
        plan_command.main([f"cache.dir={tmp_path}/cache", *arguments])
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return f"model.path={save_shape('llama-3-8b', tmp_path_factory.mktemp('llama'))}"


def test_sizes_follow_the_parameter_count(plan, llama):
    report, gib = plan(llama, "+exp=qwen9b_full", "--json"), 8_030_261_248 / 2**30
    parts, disk = report["parts_gib"], report["disk_gib"]
    assert (parts["weights"], parts["gradients"], parts["optimizer"]) == pytest.approx((gib, gib, 2 * gib))
    assert sum(parts.values()) == pytest.approx(report["peak_gib"])
    assert (disk["checkpoint"], disk["checkpoints"], disk["export"]) == pytest.approx((12 * gib, 36 * gib, 2 * gib))
    assert (report["data"], report["largest_micro_batch"], report["would_fit"]) == (None, 16384, [])

    offloaded = plan(llama, "+exp=qwen9b_full", "parallel.offload=optimizer", "--json")
    assert offloaded["parts_gib"]["optimizer"] == 0
    assert offloaded["host_gib"]["node"] - report["host_gib"]["node"] == pytest.approx(8 * gib)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("adapter=none plan.gpus=2 plan.gpu=72GB", {"plan.gpus", "plan.gpu", "parallel.offload", "optim", "adapter"}),
        ("parallel.recompute=0", {"parallel.recompute", "data.max_length"}),
    ],
)
def test_what_it_says_would_fit_does(plan, llama, job, expected):
    job += " compile=off"  # so that these jobs do not fit, whatever compiled blocks save
    report = plan(llama, *job.split(), "--json")
    assert not report["fits"]
    assert {way["overrides"][-1].partition("=")[0] for way in report["would_fit"]} >= expected
    for way in report["would_fit"]:
        keys = {override.partition("=")[0] for override in way["overrides"]}
        rest = [override for override in job.split() if override.partition("=")[0] not in keys]
        again = plan(llama, *rest, *way["overrides"], "--json")
        assert again["fits"]
        assert again["peak_gib"] == pytest.approx(way["peak_gib"])


def test_a_job_that_the_host_cannot_hold_does_not_fit(plan, llama):
    job = [llama, "adapter=none", "parallel.offload=all", "data.max_length=4096"]
    report = plan(*job, "plan.host_memory=128GB", "--json")
    assert (report["fits"], report["fits_device"], report["fits_host"]) == (False, True, False)
    assert report["host_gib"]["node"] > 28 * 8_030_261_248 / 2**30  # 16 bytes a weight, and 12 for a checkpoint
    assert report["host_gib"]["rank"] == pytest.approx(sum(report["host_parts_gib"].values()))
    ways = {way["overrides"][-1].partition("=")[0]: way for way in report["would_fit"]}
    assert {"plan.gpus", "plan.host_memory", "adapter"} <= ways.keys() and "plan.gpu" not in ways
    assert plan(*job, *ways.pop("plan.host_memory")["overrides"], "--json")["fits"]
    assert all(way["host_gib"] <= 128 for way in ways.values())
    assert "GiB of host memory, and has 128. The device has room" in plan(*job, "slurm.memory=131072")


@pytest.mark.parametrize(
    ("overrides", "gib"),
    [
        ("plan.gpus=16", 2000),
        ("plan.gpu=20GB plan.gpus=2", 128),
        ("slurm.memory=500G", 500),
        ("slurm.memory=0", 250),
        ("slurm.memory=500G plan.host_memory=1.5TB", 1536),
    ],
)
def test_a_nodes_memory(plan, tmp_path, overrides, gib):
    tiny.config("llama").save_pretrained(tmp_path)
    assert plan(f"model.path={tmp_path}", *overrides.split(), "--json")["host_gib"]["limit"] == pytest.approx(gib)


def test_a_length_beyond_the_context_is_mentioned(plan, tmp_path):
    tiny.config("llama", max_position_embeddings=2048).save_pretrained(tmp_path)
    assert "context" not in plan(f"model.path={tmp_path}", "data.max_length=2048")
    assert "2,049 tokens are beyond the model's context of 2,048" in plan(
        f"model.path={tmp_path}", "data.max_length=2049"
    )


def test_cards_with_no_nvlink_gather_slowly(plan, llama):
    def seconds(gpu):
        job = [llama, "adapter=none", "plan.gpus=8", "data.max_length=1024", "packing.tokens=1024"]
        return plan(*job, f"plan.gpu={gpu}", "--json")["estimate"]["step_seconds"]

    assert seconds("a100-80-pcie") > 2 * seconds("a100-80")
    assert seconds("80GB") > 2 * seconds("h100")
    assert "the rates of the rtx6000ada, with no NVLink" in plan(llama, "plan.gpu=48GB", "data.max_length=1024")


def test_text(plan, llama):
    assert "Time (an estimate" in plan(llama)
    text = plan(llama, "plan.gpu=16GB", "data.max_length=2048")
    assert text.startswith("Does not fit on 1 x 16gb")
    assert "  adapter=qlora  (" in text


def test_small_local_data_is_read(plan, tiny_model, tmp_path):
    rows = [{"prompt": "Say a number. " * 20, "completion": str(number)} for number in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = plan(f"model.path={tiny_model('llama')}", f"data.path={tmp_path}/rows.jsonl", "--json")["data"]
    assert 280 < data["longest"] < 350
    assert 0.8 < data["shared"] < 7 / 8


@pytest.mark.parametrize("name", tiny.UNPACKED)
def test_any_family_needs_only_its_config(plan, tmp_path, name):
    tiny.config(name).save_pretrained(tmp_path)
    assert "rough bound" in plan(f"model.path={tmp_path}", "data.max_length=512")


@pytest.mark.parametrize(("gpu", "gib"), [("48", 48), ("24GB", 24), ("22.5gib", 22.5), ("A100-40", 40)])
def test_cards_by_size_or_name(plan, tmp_path, gpu, gib):
    tiny.config("llama").save_pretrained(tmp_path)
    assert plan(f"model.path={tmp_path}", f"plan.gpu={gpu}", "--json")["capacity_gib"] == gib


@pytest.mark.parametrize("gpu", ["h101", "0", "-8GB"])
def test_an_unknown_card_is_refused(gpu):
    with pytest.raises(SystemExit, match=r"plan\.gpu: there is no GPU.*Give a size"):
        main(["plan", f"plan.gpu={gpu}"])
