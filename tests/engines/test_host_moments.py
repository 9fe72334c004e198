import pytest
import torch

from trainer.config.schema import OptimConfig
from trainer.engines import rules
from trainer.engines.pieces import Piece

# name -> the whole parameter's shape, and the length of this rank's piece
PIECES = {"a": ((9, 9), 37), "bias": ((9,), 5), "empty": ((2, 2), 0), "b": ((3, 3), 1), "c": ((20, 9), 130)}


@pytest.mark.parametrize("window", [4, 32, 2**24])
def test_offloaded_moments_give_the_same_update(monkeypatch, window):
    monkeypatch.setattr(rules, "STREAM_ELEMENTS", window)

    def train(offload):
        random = torch.Generator().manual_seed(0)
        masters = {
            name: Piece(torch.Size(shape), 0, torch.randn(length, generator=random))
            for name, (shape, length) in PIECES.items()
        }
        rule = rules.AdamW(OptimConfig(), masters, offload)
        # The last two calls leave out a piece that lies between theirs, and take theirs out of order.
        for step, names in enumerate([["a", "b", "c"], ["bias"], ["a", "c"], ["c", "bias", "a"]], 1):
            weights = [masters[name].values for name in names]
            rule.update(names, weights, [torch.randn(len(x), generator=random) for x in weights], step, 0.1, 0.1)
        return [piece.values for pieces in (masters, *rule.state().values()) for piece in pieces.values()]

    torch.testing.assert_close(train(True), train(False), rtol=1e-6, atol=1e-7)
