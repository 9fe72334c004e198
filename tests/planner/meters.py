"""Real small runs, and the CPU allocator's own peak, which also sees inside operators."""

from dataclasses import replace

from torch.profiler import ProfilerActivity, profile

from bench.shapes import RandomWeights
from tests import tiny
from trainer.config import load_config
from trainer.distributed.job import Job
from trainer.learner.learner import Learner
from trainer.learner.losses import cross_entropy
from trainer.learner.worst_case import largest_batch
from trainer.model.build import adapt, compute_dtype
from trainer.model.skeleton import build_skeleton
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import CPU, Cluster
from trainer.planner.memory import MemoryModel

SHAPE = {"hidden_size": 192, "intermediate_size": 704, "num_attention_heads": 6, "head_dim": 48, "vocab_size": 300}


class Allocator:
    """Counts the tensors that are made inside `peak`, for as long as they live."""

    def __init__(self):
        self.live, self.peaks = {}, []

    def peak(self, action):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            self.result = action()
        events, pending = [], profiler.profiler.kineto_results.experimental_event_tree()
        while pending:
            event = pending.pop()
            pending += event.children
            if hasattr(event.extra_fields, "alloc_size"):
                events.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
        total = peak = sum(self.live.values())
        for _, address, size in sorted(events):
            total += max(size, 0) - self.live.pop(address, 0)
            if size > 0:
                self.live[address] = size
            peak = max(peak, total)
        self.peaks.append(peak)
        return peak


def cpus(size, ranks=1):
    return Cluster(replace(CPU, memory_bytes=int(size)), ranks, ranks)


class Small:
    """A model with random weights, and its plan."""

    def __init__(self, name, overrides, workload, world=None, **changes):
        self.config, self.workload = load_config(["compile=off", *overrides]), workload
        self.world, dtype = world or Job(1).connect(), compute_dtype(self.config)
        self.scorer = adapt(build_skeleton(tiny.config(name, **(SHAPE | changes)), dtype), self.config)
        self.model = MemoryModel(self.config, Anatomy(self.scorer, dtype), Cluster.at_hand(self.world))

    def learner(self):
        return Learner(self.config, self.world, self.workload, (self.scorer, RandomWeights(self.world.device)))

    def step(self):
        """Load, and take one step on the largest micro-batches. Returns the settings."""
        learner = self.learner()
        learner.run(largest_batch(self.model, learner.settings.tokens, self.workload), cross_entropy, 1.0)
        learner.optim_step()
        return learner.settings
