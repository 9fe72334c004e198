"""The standard that every gradient is held to: unmodified Transformers and PEFT, one sample at a time."""

import numpy as np
import peft
import torch
import transformers

from trainer.batch import Datum
from trainer.config import load_config
from trainer.learner import Learner

EXACT = ["precision=fp32", "optim=sgd", "optim.max_grad_norm=null", "adapter.rank=3", "adapter.alpha=5"]


def learner(folder, *overrides, world=None):
    """A learner whose lora_B is not zero, so that lora_A has a gradient too."""
    made = Learner(load_config([f"model.path={folder}", *EXACT, *overrides]), world)
    for name, piece in made.engine.masters().items():
        if name.endswith("lora_B"):
            values = 0.1 * torch.randn(piece.shape.numel(), generator=torch.Generator().manual_seed(len(name)))
            piece.values.copy_(values[piece.start :][: len(piece.values)])
    made.engine.refresh()
    return made


def weights(learner):
    """The whole fp32 trainable weights, on every rank."""
    pieces = {name: (p.shape, p.start, p.values.cpu().clone()) for name, p in learner.engine.masters().items()}
    whole = {name: torch.full(shape, torch.nan) for name, (shape, _, _) in pieces.items()}
    for theirs in learner.world.gather(pieces):
        for name, (_, start, values) in theirs.items():
            whole[name].view(-1)[start : start + len(values)] = values
    return whole


def gradient(learner, lr=1024.0):
    """The accumulated gradient, as an SGD step shows it. The weights are put back afterwards."""
    before = weights(learner)
    learner.optim_step(lr)
    after = weights(learner)
    for name, piece in learner.engine.masters().items():
        piece.values.copy_(before[name].flatten()[piece.start :][: len(piece.values)])
    learner.engine.refresh()
    return {name: (before[name] - after[name]) / lr for name in before}


class Plain:
    def __init__(self, folder, trainable, scale=5 / 3, model=None):
        """`trainable`: weights by the learner's names."""
        self.model = model or transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        adapted = {name.removesuffix(".lora_A"): len(x) for name, x in trainable.items() if "lora_A" in name}
        if adapted:
            rank = max(adapted.values())
            config = peft.LoraConfig(r=rank, lora_alpha=rank * scale, target_modules=list(adapted))
            peft.inject_adapter_in_model(config, self.model)
        self.parameters = {
            name.removesuffix(".default.weight"): p for name, p in self.model.named_parameters() if p.requires_grad
        }
        assert self.parameters.keys() == trainable.keys()
        for name, parameter in self.parameters.items():
            parameter.data.copy_(trainable[name])

    def logprobs(self, data):
        out = []
        for datum in data:
            logits = self.model(torch.as_tensor(datum.tokens).long()[None], use_cache=False).logits[0]
            out.append(logits.log_softmax(-1)[range(len(logits)), torch.as_tensor(datum.targets).long()])
        return out

    def gradient(self, loss):
        grads = torch.autograd.grad(loss, list(self.parameters.values()), materialize_grads=True)
        return dict(zip(self.parameters, grads, strict=True))


def cross_entropy(data, logprobs):
    return -sum((torch.as_tensor(d.weights) * x).sum() for d, x in zip(data, logprobs, strict=True))


def error(got, expected):
    """The worst relative error of any tensor. One whose gradient vanishes is measured against the others'."""
    floor = 1e-2 * torch.stack([x.norm() for x in expected.values()]).median()
    assert floor > 0
    return float(torch.stack([(got[name] - x).norm() / x.norm().clamp(floor) for name, x in expected.items()]).max())


def assert_exact(learner, plain, data, tolerance=1e-4):
    output = learner.forward_backward(data)
    expected = cross_entropy(data, plain.logprobs(data))
    assert abs(output.metrics["loss:sum"] / expected.item() - 1) < tolerance
    assert error(gradient(learner), plain.gradient(expected)) < tolerance


def datum(sequence, first_target=1):
    """Trains sequence[first_target:]."""
    weights = (np.arange(1, len(sequence)) >= first_target).astype(np.float32)
    return Datum(np.array(sequence[:-1]), np.array(sequence[1:]), weights)


def forest(seed=0):
    """Forks in a prompt and in a target, a duplicate, a prefix, one-token branches, and a lone sample."""
    rng = np.random.default_rng(seed)
    prompt, answer, other = (rng.integers(2, 256, n).tolist() for n in (14, 41, 9))
    return [
        datum(prompt + answer, 14),
        datum(prompt[:6] + other + answer[:8], 12),
        datum(prompt + answer[:5] + other, 14),
        datum(prompt + answer, 14),
        datum(prompt + answer[:12], 16),
        datum([*prompt, 0], 14),
        datum([*prompt, 1, 1], 14),
        datum(other),
    ]
