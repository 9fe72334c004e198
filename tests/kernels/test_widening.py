"""Widened products are the fp32 products rounded once, whatever the processor."""

import pytest
import torch
import torch.nn.functional as F

from trainer.kernels import lora
from trainer.kernels.cpu.widening import widen_products


@pytest.fixture(autouse=True, scope="module")
def widened():
    library = widen_products.__wrapped__()
    yield
    library._destroy()


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


@pytest.mark.parametrize(("batch", "plain", "adding"), [((), "mm", "addmm"), ((3,), "bmm", "baddbmm")])
def test_every_form_of_a_product(batch, plain, adding):
    start, a, b = draw((*batch, 70, 90), (*batch, 70, 500), (*batch, 500, 90))
    plain, in_place, adding = getattr(torch, plain), getattr(torch.Tensor, f"{adding}_"), getattr(torch, adding)
    product = plain(a.float(), b.float()).bfloat16()
    total = adding(start.float(), a.float(), b.float(), beta=2, alpha=0.5).bfloat16()

    assert plain(a, b).equal(product)
    assert adding(start, a, b, beta=2, alpha=0.5).equal(total)
    grown, strided = a.new_empty(0), start.mT.contiguous().mT
    plain(a, b, out=grown)
    adding(start, a, b, beta=2, alpha=0.5, out=strided)
    assert grown.equal(product)
    assert strided.equal(total)
    assert not strided.is_contiguous()
    assert in_place(torch.full_like(start, torch.nan), a, b, beta=0).equal(product)
    in_place(start, a, b, beta=2, alpha=0.5)
    assert start.equal(total)


def test_a_sum_of_products_over_many_rows(either_cpu, monkeypatch):
    monkeypatch.setattr(lora, "WIDENED_ROWS", 16)
    low, x, up, weight, bias = draw((50, 4), (50, 30), (4, 20), (30, 20), (20,))
    exact = low.double() @ up.double() + x.double() @ weight.double() + bias
    found = lora.sum_of_products([low, x], [up, weight], bias)
    assert found.dtype == torch.bfloat16
    assert (found - exact).norm() < 0.003 * exact.norm()


def test_stock_attention_and_its_gradient():
    *inputs, grad, mask = draw(*[(1, 2, 50, 16)] * 4, (50, 50))

    def run(dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        out = F.scaled_dot_product_attention(*leaves, mask.to(dtype))
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    exact, found = run(torch.float32), run(torch.bfloat16)
    assert found[0].equal(exact[0].bfloat16())
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - theirs).norm() < 0.005 * theirs.norm()


def test_wrong_calls_are_still_refused():
    a, b = draw((4, 4), (4, 4))
    with pytest.raises(RuntimeError, match="Bad in-place call"):
        a[:1].clone().addmm_(a, b)
    with pytest.raises(RuntimeError, match="dtype"):
        a @ b.float()
    with pytest.raises(RuntimeError, match="dtype"):
        torch.mm(a, b, out=torch.empty(4, 4))
