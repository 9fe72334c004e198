"""What the opaque operators allocate inside, beyond their results. A tracker of tensors cannot see it.

The mixers' backward passes need more than their forward passes, at a time when more is live, so only they count.
"""

from dataclasses import dataclass

from trainer.kernels import recurrent, varlen
from trainer.kernels.choose import AttentionShape, DeltaShape
from trainer.kernels.cpu import tiling

FLASH_PADDING = 128  # rows that FlashAttention adds to each sequence's fp32 gradient


@dataclass(frozen=True)
class Load:
    """The size of a micro-batch."""

    tokens: int  # distinct
    rows: int  # along all paths
    replayed: int  # rows that a recurrence runs over: long prefixes it forks from instead
    paths: int
    longest: int


def attention_bytes(shape: AttentionShape, window: int | None, load: Load, device: str, itemsize: int) -> int:
    queries, keys = shape.heads * shape.dim, shape.key_heads * shape.dim
    copies = load.tokens * (queries + keys) * itemsize  # made contiguous
    gathered = 4 * load.rows * keys * itemsize if load.rows > load.tokens else 0  # keys, values, their gradients
    if device == "cpu":
        tile = tiling.tile_size(min(load.longest / 2, window or load.longest))
        pairs = min(tiling.BLOCK_PAIRS, load.tokens * (min(load.longest, window or load.longest) + tile) // 3)
        block = 2 * pairs * shape.heads * itemsize + pairs // tile * keys * (8 + 2 * itemsize)
        return copies + load.tokens * (4 * queries * itemsize + 8 * keys) + block
    if itemsize == 4:
        scores = 5 * min(varlen.BLOCK, load.longest) * load.longest * shape.heads
        return copies + gathered + 4 * (load.tokens * queries + 2 * load.rows * keys + scores)
    per_query_head = 2 * load.rows * queries * itemsize if shape.heads > shape.key_heads else 0
    return copies + gathered + per_query_head + 4 * (load.tokens + FLASH_PADDING * load.paths) * queries


def delta_bytes(shape: DeltaShape, load: Load, device: str, itemsize: int) -> int:
    """The backward operator runs the forward pass again, and keeps what that saves."""
    own_keys, keys, values = shape.key_heads * shape.key_dim, shape.heads * shape.key_dim, shape.heads * shape.dim
    channels, state = 2 * own_keys + values, keys * shape.dim
    gathered = channels * itemsize * (load.replayed > load.tokens)
    if device == "cpu" or itemsize == 4:
        chunk = recurrent.CHUNK
        row = 2 * channels * itemsize + 4 * (4 * own_keys + 2 * keys + 7 * values + 10 * shape.heads * chunk)
        row += 4 * state // chunk + 2 * gathered
        return (load.replayed + load.paths * chunk // 2) * row + 3 * 4 * load.paths * state
    # The inputs; w and the keys' two gradients; the new values, the output and two gradients; the chunk's matrices;
    # each chunk's state and its gradient. A path adds a final state's gradient, and half a chunk on average.
    chunk = recurrent.FLA_CHUNK
    row = itemsize * (channels + 3 * keys + 4 * values + 3 * shape.heads * chunk + 2 * state // chunk) + gathered
    return load.replayed * row + load.paths * state * (4 + itemsize)


def nf4_bytes(codes: int, itemsize: int) -> int:
    """The dequantized weight, and its scales in fp32."""
    return 2 * codes * itemsize + codes // 8
