"""The standard that every gradient is held to: unmodified Transformers and PEFT, one sample at a time."""

from dataclasses import replace

import numpy as np
import peft
import torch
import transformers

from trainer.config import load_config
from trainer.config.schema import ObjectiveConfig
from trainer.learner.batch import Datum
from trainer.learner.learner import Learner

EXACT = [
    "precision=fp32",
    "optim=sgd",
    "optim.max_grad_norm=null",
    "adapter.rank=3",
    "adapter.alpha=5",
    "data.max_length=1024",
]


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


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def dequantized(folder):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = load(folder)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = dequantize_4bit(*quantize_4bit(module.weight.data, quant_type="nf4"))
    return model


def logprobs(model, data):
    out = []
    for datum in data:
        logits = model(torch.tensor(datum.tokens).long()[None], use_cache=False).logits[0]
        out.append(logits.log_softmax(-1)[range(len(logits)), torch.tensor(datum.targets).long()])
    return out


class Plain:
    def __init__(self, folder, trainable, scale=5 / 3, model=None, token_ids=()):
        """`trainable`: weights by the learner's names. Trained rows are read off the whole matrix's gradient."""
        self.model, self.token_ids = model or load(folder), list(token_ids)
        adapted = {name.removesuffix(".lora_A"): len(x) for name, x in trainable.items() if "lora_A" in name}
        if adapted:
            rank = max(adapted.values())
            config = peft.LoraConfig(r=rank, lora_alpha=rank * scale, target_modules=list(adapted))
            peft.inject_adapter_in_model(config, self.model)
        own = {name.removesuffix(".default.weight"): p for name, p in self.model.named_parameters()}
        assert {name for name, p in own.items() if p.requires_grad} <= trainable.keys()
        self.parameters = {name: own[name.replace("token_rows", "weight")].requires_grad_() for name in trainable}
        for name, parameter in self.parameters.items():
            parameter.data[self._rows(name)] = trainable[name]

    def _rows(self, name):
        return self.token_ids if name.endswith("token_rows") else ...

    def logprobs(self, data):
        return logprobs(self.model, data)

    def gradient(self, loss):
        grads = torch.autograd.grad(loss, list(self.parameters.values()), materialize_grads=True)
        return {name: grad[self._rows(name)] for name, grad in zip(self.parameters, grads, strict=True)}


def cross_entropy(data, logprobs):
    return -sum((torch.as_tensor(d.weights) * x).sum() for d, x in zip(data, logprobs, strict=True))


def error(got, expected):
    """The worst relative error of any tensor. One whose gradient vanishes is measured against the others'.

    Its terms cancel, and fp32 leaves up to 2e-6 of a typical tensor's norm, on either side of the comparison.
    """
    floor = 5e-2 * torch.stack([x.norm() for x in expected.values()]).median()
    assert floor > 0
    return float(torch.stack([(got[name] - x).norm() / x.norm().clamp(floor) for name, x in expected.items()]).max())


def assert_exact(learner, plain, data, tolerance=1e-4):
    output = learner.forward_backward(data)
    assert_matches(learner, output, plain, cross_entropy(data, plain.logprobs(data)), tolerance)


def assert_matches(learner, output, plain, expected, tolerance=1e-4):
    assert abs(output.metrics["loss:sum"] / expected.item() - 1) < min(tolerance, 0.01)
    assert error(gradient(learner), plain.gradient(expected)) < tolerance


def assert_losses_exact(learner, plain):
    """Each named loss, a user's function, and DPO in one pass and in two, against their plain formulas."""
    rng = np.random.default_rng(2)
    data = []
    for each, now in zip(forest(), plain.logprobs(forest()), strict=True):
        noise, advantages, weights = rng.normal(size=(3, len(now))).astype(np.float32)
        sampled = now.detach().numpy() + 0.3 * noise  # far enough for PPO to clip some, on both sides
        data.append(replace(each, weights=each.weights * weights, advantages=advantages, logprobs=sampled))

    def flat(name):
        return torch.cat([torch.as_tensor(getattr(each, name)) for each in data])

    def ratio(logprobs):
        return (torch.cat(logprobs) - flat("logprobs")).exp()

    def coupled(data, logprobs):
        return torch.stack([x[each.weights != 0].mean() for each, x in zip(data, logprobs, strict=True)]).logsumexp(0)

    def preference(data, logprobs):
        gains = [
            (torch.as_tensor(d.weights) * (x - torch.as_tensor(d.logprobs))).sum()
            for d, x in zip(data, logprobs, strict=True)
        ]
        return -torch.nn.functional.logsigmoid(0.3 * torch.stack(gains).view(-1, 2).sum(1)).sum()

    weights, advantages = flat("weights"), flat("advantages")
    formulas = {
        "cross_entropy": cross_entropy,
        "importance_sampling": lambda _, x: -(weights * ratio(x) * advantages).sum(),
        "ppo": lambda _, x: -(weights * torch.min(ratio(x) * advantages, ratio(x).clamp(0.8, 1.2) * advantages)).sum(),
        coupled: coupled,
    }
    for loss, formula in formulas.items():
        assert_matches(learner, learner.forward_backward(data, loss), plain, formula(data, plain.logprobs(data)))
    for budget, two_passes in [(128, False), (56, True)]:
        learner.apply(replace(learner.settings, tokens=budget))
        batch = learner.pack(data, [2] * 4, coupled=True)
        assert batch.needs_two_passes == two_passes
        output = learner.run(batch, ObjectiveConfig(name="dpo", beta=0.3).build().loss, 1.0)
        assert_matches(learner, output, plain, preference(data, plain.logprobs(data)))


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
