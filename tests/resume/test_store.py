"""The format: what it gives back, and what it refuses."""

import json
import os
import pickle
import resource
import shutil

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash

from tests import plain
from tests.launching import Ranks
from tests.resume import kit
from trainer.checkpoint import state, tensors
from trainer.checkpoint.store import Checkpoint, Damaged, find_checkpoint, seal
from trainer.cli import main
from trainer.errors import UserError
from trainer.utils.files import digest


@pytest.fixture
def copy(unbroken, run):
    return shutil.copytree(unbroken(), run) / "checkpoint-10"


def _live(learner):
    pieces = {"weights": learner.engine.masters()} | learner.engine.optimizer.state()
    values = {(kind, name): piece.values.clone() for kind in pieces for name, piece in pieces[kind].items()}
    return values | {"random": learner.random.states, "steps": learner.engine.optimizer.steps}


def _save_and_load(model, path, overrides):
    state.CHUNK_ELEMENTS = 100
    first = plain.learner(model, "optim=adamw", "precision=bf16", "adapter.dropout=0.1", *overrides)
    for seed in range(2):
        first.forward_backward(plain.forest(seed))
        first.optim_step()
    state.save_state(first, path)
    saved, logprobs, whole = _live(first), first.forward(plain.forest()).flat, plain.weights(first)

    second = type(first)(first.config, first.world)
    assert not torch.equal(second.forward(plain.forest()).flat, logprobs)
    checkpoint = state.load_state(second, path)
    torch.testing.assert_close(_live(second), saved, rtol=0, atol=0)
    assert torch.equal(second.forward(plain.forest()).flat, logprobs)
    for name, values in whole.items():
        assert torch.equal(checkpoint.read(name, 7, values.numel() - 1), values.flatten()[7:-1])
    with pytest.raises(UserError, match="exists already"):
        state.save_state(second, path)


@pytest.mark.parametrize(
    ("ranks", "overrides"), [(3, "parallel=fsdp"), (4, "parallel=hsdp parallel.shard_size=2 adapter=none")]
)
def test_the_restored_state_is_bit_identical(tiny_model, tmp_path, ranks, overrides):
    with Ranks(ranks, _save_and_load, tiny_model("llama_tied"), tmp_path / "state", overrides.split()) as job:
        assert job.wait() == [0] * ranks, job.output


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_pytorch_reads_it_by_parameter_name(unbroken):
    path, expected = unbroken(ranks=2) / "checkpoint-10", kit.tensors(unbroken(ranks=2))
    loaded = {f"{kind}/{name}": torch.zeros_like(values) for (kind, name), values in expected.items()}
    dcp.load(loaded, checkpoint_id=path, no_dist=True)
    assert all(torch.equal(loaded[f"{kind}/{name}"], values) for (kind, name), values in expected.items())


def test_replicas_store_the_trainable_weights_once(unbroken):
    alone, replicated = (
        [file.stat().st_size for file in r.glob("checkpoint-10/*.distcp")] for r in (unbroken(), unbroken(ranks=2))
    )
    assert sum(replicated) == sum(alone) < 3 * min(replicated)
    assert all(".lora_" in name for name in find_checkpoint(unbroken()).shapes)


@pytest.mark.parametrize("name", ["manifest.json", "state.json", ".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("harm", ["removed", "cut", "zeroed"])
def test_damage_to_any_file_is_found(copy, name, harm):
    content = (copy / name).read_bytes()
    (copy / name).unlink()
    if harm != "removed":
        (copy / name).write_bytes(content[:-9] if harm == "cut" else bytes(len(content)))
    with pytest.raises(Damaged, match="checkpoint-10 is damaged"):
        Checkpoint(copy).check_weights()
    assert find_checkpoint(copy.parent).step == 8


def test_one_flipped_bit_is_found(copy):
    kit.flip_a_weight(copy)
    assert find_checkpoint(copy.parent).step == 8
    with pytest.raises(Damaged, match="checksum"):
        kit.tensors(copy)
    with pytest.raises(SystemExit, match="name an earlier checkpoint"):
        main(["export", str(copy.parent), str(copy.parent / "out")])
    main(["export", str(copy.parent / "checkpoint-8"), str(copy.parent / "out")])
    assert json.loads((copy.parent / "out/export.json").read_text())["step"] == 8


def test_every_bit_of_the_manifest_is_checked(copy):
    content = (copy / "manifest.json").read_bytes()
    for bit in range(8 * len(content)):
        flipped = bytearray(content)
        flipped[bit // 8] ^= 1 << bit % 8
        (copy / "manifest.json").write_bytes(flipped)
        with pytest.raises(Damaged):
            Checkpoint(copy)


def test_a_bit_anywhere_in_a_chunk_is_damage_or_changes_no_value(tmp_path):
    values = torch.arange(4.0)
    checksums = tensors.write_metadata(
        tmp_path, [tensors.write_chunks(tmp_path, [tensors.Chunk("x", 4, 0, values)], 0)]
    )
    (file,), reader, found = tmp_path.glob("*.distcp"), tensors.Tensors(tmp_path, checksums), 0
    content = file.read_bytes()
    with file.open("r+b", buffering=0) as stored:
        for bit in range(8 * len(content)):
            os.pwrite(stored.fileno(), bytes([content[bit // 8] ^ 1 << bit % 8]), bit // 8)
            try:
                assert reader._chunk("x", 0, 4).tolist() == values.tolist()
            except ValueError:
                found += 1
            os.pwrite(stored.fileno(), content[bit // 8 :][:1], bit // 8)
    assert found >= 4 * 32


def _read_with_little_memory(path, name, size):
    checkpoint, values = Checkpoint(path), torch.empty(size)
    # Room for the stored bytes, but not for the tensor beside them.
    limit = psutil.Process().memory_info().vms + 6 * size
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with pytest.raises(UserError, match="ran out of memory") as error:
        checkpoint.fill(values, name, 0)
    assert not isinstance(error.value, Damaged)


def test_running_out_of_memory_is_not_damage(copy, tmp_path):
    size = 2**24
    (draft := tmp_path / "draft").mkdir()
    receipt = tensors.write_chunks(draft, [tensors.Chunk("weights/large", size, 0, torch.ones(size))], 0)
    seal(draft, tmp_path / "large", [receipt], Checkpoint(copy).contents)
    with Ranks(1, _read_with_little_memory, tmp_path / "large", "large", size) as job:
        assert job.wait() == [0], job.output


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_opening_runs_no_code(copy, tmp_path):
    (copy / ".metadata").write_bytes(payload := pickle.dumps(MakesAFolder(tmp_path / "ran")))
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["checksums"][".metadata"] = xxhash.xxh3_64_hexdigest(payload)
    del manifest["checksum"]
    (copy / "manifest.json").write_text(json.dumps(manifest | {"checksum": digest(manifest)}))
    with pytest.raises(Damaged, match="mkdir, which is not allowed"):
        Checkpoint(copy).check_weights()
    assert not (tmp_path / "ran").exists()


def test_another_format_is_refused_and_not_passed_over(copy):
    (copy / "manifest.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="format 3"):
        find_checkpoint(copy.parent)


def test_a_folder_without_checkpoints(tmp_path):
    with pytest.raises(UserError, match="There is no checkpoint in"):
        find_checkpoint(tmp_path)
