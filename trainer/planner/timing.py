"""An estimate of a step's time, from data sheets. Its main use is to rank settings that all fit."""

from trainer.packing.balance import GATHERED_PER_TOKEN
from trainer.planner.memory import MemoryModel, Settings
from trainer.planner.workload import Workload

UTILISATION = 0.55  # of the data sheet's FLOP/s, in large micro-batches
OVERHEAD_TOKENS = 256  # a micro-batch's fixed costs, as tokens
BEFORE_LAST_MATMUL = 0.73  # of a block's forward pass; a compiled block recomputes no more
LINK_UTILISATION = 0.7
EXPOSED = 0.15  # of overlapped transfers: their kernels take processors from the matmuls, and the first has no cover
NETWORK = 25e9  # bytes/s between nodes, for each GPU
HOST_LINK = 20e9  # bytes/s between a GPU and pinned host memory


def step_tokens(model: MemoryModel, workload: Workload) -> int:
    """With no data, every record is as long as allowed."""
    return workload.step_tokens or model.config.train.batch_size * (1 + model.pairs) * workload.longest


def rank_work(model: MemoryModel, budget: int, workload: Workload) -> tuple[float, float]:
    """A rank's micro-batches and computed tokens in a step. Each split of a tree repeats a prefix."""
    tokens = step_tokens(model, workload) / model.cluster.ranks
    if not model.packs:
        return max(1, tokens / workload.sample_tokens), tokens
    distinct, budget = tokens * (1 - workload.shared), max(budget, workload.sample_tokens)
    sample = workload.sample_tokens - workload.prefix  # distinct; uneven samples leave half of one unfilled
    room = max(budget - workload.prefix - sample / 2 * (workload.sample_tokens < workload.longest), sample, 1)
    count = max(1, distinct / room, tokens / (budget * GATHERED_PER_TOKEN))
    return count, min(tokens, distinct + count * workload.prefix)


def step_seconds(model: MemoryModel, settings: Settings, workload: Workload) -> float:
    anatomy, cluster, place = model.anatomy, model.cluster, model.placement(settings.engine)
    count, tokens = rank_work(model, settings.tokens, workload)
    forward = 1 / 3 if model.config.adapter.name == "none" else 1 / 2  # its share of both passes
    blocks, size = max(len(anatomy.blocks), 1), min(tokens, max(settings.tokens, workload.sample_tokens))
    recomputed = settings.recomputed(size, workload.longest, blocks)
    matmuls, attention = anatomy.flops.token, anatomy.flops.pair * workload.sample_tokens / 2
    again = forward * matmuls * (BEFORE_LAST_MATMUL if model.compiled else 1)
    again += attention / 3 * (not settings.keep_attention)
    per_token = matmuls + attention + again * recomputed / blocks
    if model.pairs and not (model.packs and settings.tokens >= 2 * workload.sample_tokens):
        per_token += forward * (matmuls + attention)  # a pair that is split takes a forward pass of its own first
    flops = (tokens + count * OVERHEAD_TOKENS) * per_token
    flops += min(tokens, step_tokens(model, workload) * workload.trained / cluster.ranks) * anatomy.flops.target

    def sending(size: float, ranks: int) -> float:
        link = cluster.gpu.interconnect_bandwidth
        link = link if ranks <= cluster.per_node else min(link, NETWORK * cluster.per_node)
        return size * (1 - 1 / ranks) / (link * LINK_UTILISATION)

    weights, gradients = place.compute_bytes(anatomy.total), 4 * anatomy.total.trained
    each = 2 * weights * place.gathers + gradients * (not place.reduces_once)
    overlapped = count * sending(each, place.shards)
    if place.offload == "all":
        overlapped += count * each / place.shards / HOST_LINK
    once = sending(2 * gradients, cluster.ranks) * place.reduces_once + 2 * place.offloaded_moments / HOST_LINK
    inputs = 2 * recomputed * tokens * anatomy.width * anatomy.itemsize * settings.offload_activations
    computing = flops / (cluster.gpu.flops * UTILISATION)
    return max(computing + EXPOSED * overlapped, overlapped) + once + inputs / HOST_LINK
