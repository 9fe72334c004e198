"""A learner's state, into a checkpoint and back. Every function here is collective."""

import base64
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.changes import Changes
from trainer.checkpoint.store import WEIGHTS, Checkpoint, open_checkpoint, seal
from trainer.checkpoint.tensors import Chunk, write_chunks
from trainer.checkpoint.watchdog import ending_on_stall
from trainer.data import Serving
from trainer.distributed.agreement import agree, agreeing
from trainer.distributed.job import World
from trainer.engines import Piece
from trainer.engines.pinned import host_zeros
from trainer.errors import UserError
from trainer.learner.learner import Learner
from trainer.utils.files import draft_of

CHUNK_ELEMENTS = 2**24  # a reader holds one chunk at a time
ADAPTER_KEYS = "adapter.rank", "adapter.alpha", "adapter.token_ids"


class HostSnapshot:
    """A copy of this rank's share of the state in host memory, which can be written while training goes on."""

    def __init__(self, learner: Learner, base: BaseModel, serving: Serving | None) -> None:
        self.learner, self._base, self._serving = learner, base, serving
        masters = learner.engine.masters()
        self._share = _share(masters, learner.world)
        self._elements = sum(len(masters[name].values[offset:][:CHUNK_ELEMENTS]) for name, offset in self._share)
        self._chunks: dict[tuple[str, int], Chunk] = {}  # reused, as new pages cost more than the copy

    @property
    def bytes(self) -> int:
        """The most that this rank writes."""
        return self._elements * 4 * 3  # fp32 weights, and two moments

    def capture(self, path: Path, extra: dict[str, Any], moments: bool = True) -> None:
        """`extra` joins the checkpoint's JSON. The last `write` must have ended. Only an export can lack `moments`."""
        learner, world, optimizer = self.learner, self.learner.world, self.learner.engine.optimizer
        masters = learner.engine.masters()
        for kind, pieces in ({WEIGHTS: masters} | (optimizer.state() if moments else {})).items():
            for name, offset in self._share:
                self._copy(f"{kind}/{name}", pieces[name], offset)
        world.synchronize()
        drafts, random = zip(*world.gather((draft_of(path), _random_state(learner))), strict=True)
        self._path, self._draft = path, drafts[0]
        self._contents = {
            "step": optimizer.steps,
            "optimizer_steps": optimizer.steps,
            "config": learner.config.recorded(),
            "base": asdict(self._base),
            "serving": asdict(self._serving) if self._serving else None,
            "shapes": {name: list(piece.shape) for name, piece in masters.items()},
            "random": random,
        } | extra

    def save(self, path: Path, extra: dict[str, Any], moments: bool = True) -> None:
        """`capture` and `write`, for a caller that waits."""
        self.capture(path, extra, moments)
        with ending_on_stall(self.learner.world, path, self.learner.config.parallel.timeout_minutes):
            self.write(self.learner.world.aside())

    def write(self, world: World) -> None:
        """From another thread, `world` must have a group of its own."""
        try:
            with world.raising_together(UserError), self._explaining_failure():
                self._draft.mkdir(parents=True, exist_ok=True)
                receipt = write_chunks(self._draft, list(self._chunks.values()), world.rank)
            receipts = world.gather_on_first(receipt)
            with world.raising_together(UserError), self._explaining_failure():
                if world.rank == 0:
                    seal(self._draft, self._path, receipts, self._contents)
        except UserError:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise

    def _copy(self, key: str, piece: Piece, offset: int) -> None:
        live = piece.values[offset : offset + CHUNK_ELEMENTS]
        if (key, offset) not in self._chunks:
            buffer = host_zeros(len(live), live.device)
            self._chunks[key, offset] = Chunk(key, piece.shape.numel(), piece.start + offset, buffer)
        self._chunks[key, offset].values.copy_(live, non_blocking=True)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            # torch.save answers a failed write with an error of its own.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise UserError(
                f"Cannot write the checkpoint {self._path}: {cause.strerror or cause}. Earlier checkpoints are "
                "whole. Make room on that disk, or fix its permissions, and run the same command again."
            ) from None


def _share(masters: dict[str, Piece], world: World) -> list[tuple[str, int]]:
    """The chunks that this rank writes, by name and offset into its piece. Replicas divide the work."""
    held = [
        (name, piece.start + offset, min(CHUNK_ELEMENTS, len(piece.values) - offset))
        for name, piece in masters.items()
        for offset in range(0, len(piece.values), CHUNK_ELEMENTS)
    ]
    holders = defaultdict(list)
    for rank, theirs in enumerate(world.gather(held)):
        for chunk in theirs:
            holders[chunk].append(rank)
    loads, share = [0] * world.size, []
    for (name, start, length), ranks in holders.items():
        writer = min(ranks, key=loads.__getitem__)
        loads[writer] += length
        if writer == world.rank:
            share.append((name, start - masters[name].start))
    return share


def save_state(learner: Learner, path: Path, serving: Serving | None = None, base: BaseModel | None = None) -> None:
    """Write a checkpoint to a new folder, and return when it is complete. `base` is as it was when loaded."""
    agree(learner.world, "save_state")
    path = Path(path).expanduser()
    if learner.world.gather(path.exists())[0]:
        raise UserError(f"{path} exists already. Give the checkpoint a new name.")
    HostSnapshot(learner, base or BaseModel.of(learner.config, learner.world), serving).save(path, {})


def load_state(learner: Learner, path: Path, optimizer: bool = True, base: BaseModel | None = None) -> Checkpoint:
    """Restore a checkpoint, or a run's newest. Without `optimizer`, only the weights."""
    agree(learner.world, "load_state", optimizer=bool(optimizer))
    base = base or BaseModel.of(learner.config, learner.world)
    with agreeing(learner.world, "load_state") as arguments:
        checkpoint = open_checkpoint(path)
        if changed := checkpoint.base.changes_in(base):
            raise UserError(
                f"{checkpoint.path} was trained on another model, that in {checkpoint.base.folder}: {changed}."
            )
        if changes := Changes(checkpoint.config, learner.config).within(*ADAPTER_KEYS):
            raise UserError(f"{checkpoint.path} holds another adapter: {'; '.join(changes)}. Use its settings.")
        arguments["checkpoint"] = checkpoint.identity.encode()  # each node may have a copy
    restore(learner, checkpoint, optimizer)
    return checkpoint


def restore(learner: Learner, checkpoint: Checkpoint, optimizer: bool = True) -> None:
    """If any rank finds damage, all raise Damaged, and the learner holds a mixture until it is restored again."""
    engine, masters = learner.engine, learner.engine.masters()
    moments = engine.optimizer.state() if optimizer else {}
    if checkpoint.shapes != {name: tuple(piece.shape) for name, piece in masters.items()}:
        raise UserError(f"{checkpoint.path} holds other weights than are trained here. Use its `adapter` settings.")
    if optimizer and (name := checkpoint.config.optim.name) != learner.config.optim.name:
        raise UserError(f"{checkpoint.path} holds the state of optim={name}. Use that, or load the weights alone.")
    with learner.world.raising_together(UserError):
        for kind, pieces in ({WEIGHTS: masters} | moments).items():
            for key, piece in pieces.items():
                checkpoint.fill(piece.values, key, piece.start, kind)
    engine.refresh()
    if optimizer:
        engine.optimizer.restore(moments, checkpoint.contents["optimizer_steps"])
        _restore_random(checkpoint, learner)


def _random_state(learner: Learner) -> dict[str, str]:
    return {kind: base64.b64encode(state.numpy().tobytes()).decode() for kind, state in learner.random.states.items()}


def _restore_random(checkpoint: Checkpoint, learner: Learner) -> None:
    """On other hardware there is no stream to continue, so each rank starts one that the run has not used."""
    saved, world = checkpoint.contents["random"], learner.world
    if len(saved) == world.size and world.device.type in saved[world.rank]:
        learner.random.states = {
            kind: torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
            for kind, text in saved[world.rank].items()
        }
    else:
        learner.random.seed(zlib.crc32(f"{checkpoint.config.train.seed}/{checkpoint.step}/{world.rank}".encode()))
