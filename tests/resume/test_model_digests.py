"""A base model is known by every byte of it that is used, and by nothing else."""

import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import plain, tiny
from trainer.checkpoint import model_digests as hashing
from trainer.checkpoint.base_model import BaseModel
from trainer.config import Config
from trainer.errors import UserError
from trainer.utils import digests
from trainer.utils.digests import content_digest


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def settings(folder):
    return Config(model={"path": str(folder)}, cache={"dir": str(folder.parent)})


def base(folder, ranks=None):
    return BaseModel.of(settings(folder), ranks)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def on_ranks(folders):
    """Each thread is a rank that sees its own folder."""
    values, barrier = [None] * len(folders), threading.Barrier(len(folders), timeout=30)

    def run(rank):
        def gather(value):
            values[rank] = json.dumps(value)
            barrier.wait()
            gathered = list(map(json.loads, values))
            barrier.wait()
            return gathered

        return base(folders[rank], SimpleNamespace(rank=rank, gather=gather)).parts

    with ThreadPoolExecutor(len(folders)) as pool:
        return list(pool.map(run, range(len(folders))))


@pytest.fixture
def blocks_read(monkeypatch):
    """How often each block was read. Blocks are small, and every file is worth remembering."""
    read, hash_blocks = [], hashing._hash_blocks

    def counting(path, tensor, starts):
        read.extend((path, tensor.key, start) for start in starts)
        return hash_blocks(path, tensor, starts)

    monkeypatch.setattr(hashing, "_hash_blocks", counting)
    monkeypatch.setattr(hashing, "BLOCK", 1000)
    monkeypatch.setattr(hashing, "TASK_BLOCKS", 3)
    monkeypatch.setattr(digests, "LARGE_FILE", 0)
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    return read


def test_the_path_the_dates_and_the_split_into_files_do_not_count(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other", ignore=shutil.ignore_patterns("model*"))
    plain.load(model).save_pretrained(other)
    (other / "README.md").write_text("Not used.")
    assert len(list(other.glob("*.safetensors"))) == 1 < len(list(model.glob("*.safetensors")))
    assert base(other).identity == base(model).identity
    assert base(model).changes_in(base(other)) is None


@pytest.mark.parametrize("change", ["one bit", "rows replaced", "blocks swapped"])
def test_any_change_inside_a_large_tensor_is_found_and_named(tmp_path, change):
    folder = tiny.save_model("llama", tmp_path / "model", vocab_size=16384)
    trained = base(folder)
    key = "model.embed_tokens.weight"
    shard = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][key]
    tensors = {name: x.clone() for name, x in load_file(shard).items()}
    if change == "one bit":
        tensors[key].view(torch.int32)[3000, 7] ^= 1
    elif change == "rows replaced":
        tensors[key][200:5184] = 0.5
    else:
        tensors[key] = tensors[key].roll(hashing.BLOCK // 4 // 32, 0)
    save_file(tensors, shard, {"format": "pt"})
    assert trained.changes_in(base(folder)) == f"in {folder}, {key} changed"
    with pytest.raises(UserError, match=f"not the one that was trained on: in .*, {key} changed"):
        trained.find(settings(folder))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("config.json", "1e-06", "1e-04"),
        ("generation_config.json", "257", "258"),
        ("tokenizer.json", '"A"', '"@@"'),
        ("tokenizer_config.json", "im_end", "im_start"),
        ("chat_template.jinja", "assistant", "model"),
    ],
)
def test_an_edited_config_or_tokenizer_is_named(model, name, old, new):
    trained = base(model)
    (model / name).write_text((model / name).read_text().replace(old, new))
    assert trained.changes_in(base(model)) == f"in {model}, {name} changed"


def test_a_file_that_came_or_went_is_named(model):
    trained = base(model)
    (model / "chat_template.jinja").rename(model / "added_tokens.json")
    assert trained.changes_in(base(model)) == f"in {model}, chat_template.jinja is missing, added_tokens.json is new"


def test_ranks_divide_the_reading_and_it_is_done_once(model, blocks_read):
    shared = on_ranks([model] * 3)
    assert set(Counter(blocks_read).values()) == {1}
    count = len(blocks_read)
    assert shared == [*on_ranks([model] * 2), base(model).parts]
    assert len(blocks_read) == count

    for note in (model.parent / "hashes").glob("*.json"):
        flip(note, note.read_bytes().index(b"\n") - 2)  # within a digest
    assert base(model).parts == shared[0]
    assert len(blocks_read) == 2 * count

    flip(next(model.glob("*.safetensors")), -1)
    assert base(model).parts != shared[0]


def test_each_nodes_own_copy_is_checked_whole(model, tmp_path, blocks_read):
    copy = shutil.copytree(model, tmp_path / "copy")
    assert on_ranks([model, model, copy, copy]) == [base(model).parts] * 4
    flip(next(copy.glob("*.safetensors")), -1)
    with pytest.raises(UserError, match="Rank 2 finds another model"):
        on_ranks([model, model, copy, copy])


def test_a_folders_digest_is_of_its_names_and_bytes(model, tmp_path):
    seen = {content_digest(model), content_digest(shutil.copytree(model, tmp_path / "copy"))}
    assert len(seen) == 1
    (model / "inner").mkdir()
    moved = (model / "tokenizer.json").rename(model / "inner/tokenizer.json")
    seen.add(content_digest(model))
    flip(moved, 3000)
    assert len(seen | {content_digest(model)}) == 3
