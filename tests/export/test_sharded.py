"""What sharded engines saved is exported by one process."""

import pytest
import torch

from tests import published
from tests.export import kit, ranks
from tests.launching import Ranks
from trainer.checkpoint.store import Checkpoint
from trainer.export.write import export


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    kit.write_chats(folder / "data.jsonl")
    with Ranks(2, ranks.main, base("published_qwen_tied"), folder) as job:
        assert job.wait() == [0, 0], job.output
    return folder


@pytest.mark.parametrize(("engine", "adapter"), ranks.CASES)
def test_a_sharded_save_reloads_as_the_live_model(saved, engine, adapter, tmp_path):
    name = f"{engine}-{adapter}"
    export(Checkpoint(saved / name), tmp_path)
    model = kit.load(tmp_path) if adapter == "none" else kit.load_adapter(tmp_path / "text_only")
    torch.testing.assert_close(kit.logprobs(model), torch.load(saved / f"{name}.pt"), atol=1e-4, rtol=0)
    assert all(x.ndim and x.any() for x in published.tensors(tmp_path).values())


def test_two_ranks_score_as_one_does(saved, capsys):
    alone = kit.evaluate(capsys, saved, saved / "zero3-lora", f"data.path={saved / 'data.jsonl'}")
    for rank in (0, 1):
        assert kit.read_json(saved / f"score-{rank}.json")["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-5)
