"""Where only a split would do, `Guard` gives the whole batch's gradients or refuses."""

import contextlib
import copy
import random

import pytest
import torch
from guard_harness import gradients, refusing
from torch import nn
from torch.nn import functional as F

import oomwise

ROWS = 16
pytestmark = pytest.mark.usefixtures("quick_collections")


class AddsAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(_, x, loss):
        return x.view_as(x)

    @staticmethod
    def backward(_, gradient):
        return gradient, torch.ones(())


def plain(out, batch):
    return F.cross_entropy(out, batch["y"])


def with_hook(out, batch):
    out.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    return plain(out, batch)


def mined_triplets(out, batch):
    distances, is_same = torch.cdist(out, out), batch["y"][:, None] == batch["y"]
    is_triplet = (is_same & ~torch.eye(len(out), dtype=torch.bool))[:, :, None] & ~is_same[:, None]
    gaps = (distances[:, :, None] - distances[:, None] + 1).relu()
    return plain(out, batch) + (gaps * is_triplet).sum() / is_triplet.sum().clamp(min=1)


def balanced_experts(out, batch):
    shares = F.one_hot(out.argmax(1), 4).float().mean(0)
    return plain(out, batch) + 0.001 * 4 * (shares * out.softmax(1).mean(0)).sum()


def paired(out, take):
    """As at the start of DPO, the value is the same for any pairs. Only the gradients differ."""
    scores = out[:, 0] - out[:, 0].detach()
    return -F.logsigmoid(torch.sub(*take(scores))).mean()


# Each loss, and whether it has to be split.
LOSSES = {
    "a mean": (plain, True),
    "a sum": (lambda out, batch: F.cross_entropy(out, batch["y"], reduction="sum"), True),
    "a mean with a weight for each row": (lambda out, batch: (out.square() * batch["hot"]).mean(), True),
    "a rare class": (lambda out, batch: F.cross_entropy(out, batch["y"], torch.tensor([1, 1, 1, 10.0])), False),
    "a rare one-hot class": (
        lambda out, batch: F.cross_entropy(out, batch["hot"].argmax(1), torch.tensor([1, 1, 1, 10.0])),
        False,
    ),
    "a mean over one class": (lambda out, batch: F.cross_entropy(out, batch["y"], ignore_index=0), False),
    "weak negatives": (
        lambda out, b: plain(out, b) + 0.01 * F.cross_entropy(out @ out.T, torch.arange(len(out))),
        False,
    ),
    "weak coupling": (lambda out, batch: plain(out, batch) + 0.01 * out.mean(0).norm(), False),
    "balanced experts": (balanced_experts, False),
    "mined triplets": (mined_triplets, False),
    "the hardest rows": (lambda out, b: F.cross_entropy(out, b["y"], reduction="none").topk(1)[0].mean(), False),
    "the hardest 48 values": (lambda out, _: out.square().flatten().topk(min(48, out.numel()))[0].mean(), False),
    "a root of a mean": (lambda out, batch: plain(out, batch).sqrt(), False),
    "chosen then rejected": (lambda out, _: paired(out, lambda scores: scores.chunk(2)), False),
    "interleaved pairs": (lambda out, _: paired(out, lambda scores: (scores[::2], scores[1::2])), False),
    "a hook on an activation": (with_hook, False),
    "a hook on a weight": (plain, False),
    "a hook on a module": (plain, False),
    "a loss added in backward": (lambda out, b: plain(AddsAuxiliaryLoss.apply(out, out.square().mean()), b), False),
    "one draw by torch": (lambda out, batch: plain(out * torch.rand(()), batch), False),
    "one draw by Python": (lambda out, batch: plain(out * random.random(), batch), False),
    "a loss near zero": (lambda out, batch: 1e-7 * out.mean(0).norm(), False),
}


def error_after_split(name, seed, is_bfloat16, most_rows):
    """Returns None if it was refused."""
    torch.manual_seed(seed)
    model, labels = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randint(3, (ROWS,))
    labels[torch.randint(ROWS, ())] = 3
    batch, twin = {"x": torch.randn(ROWS, 8), "y": labels, "hot": F.one_hot(labels).float()}, copy.deepcopy(model)

    def step(net, backward):
        torch.manual_seed(seed), random.seed(seed)
        if name == "a hook on a weight":
            net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        if name == "a hook on a module":
            net[2].register_full_backward_pre_hook(lambda _, given: (given[0].clamp(-0.02, 0.02),))

        def loss_fn(part):
            with torch.autocast("cpu", torch.bfloat16, enabled=is_bfloat16):
                out = net(part["x"])
            return LOSSES[name][0](out.float(), part)

        backward(loss_fn)
        return gradients(net)

    expected = step(twin, lambda loss_fn: loss_fn(batch).backward())
    with contextlib.suppress(torch.OutOfMemoryError):
        guard = oomwise.Guard(model)
        found = step(model, lambda loss_fn: guard.backward(refusing(loss_fn, most_rows, lambda b: len(b["y"])), batch))
        return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("is_bfloat16", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_no_wrong_gradient(name, is_bfloat16):
    errors = [error_after_split(name, seed, is_bfloat16, rows) for seed, rows in enumerate([2, 4, 8, 2, 5, 15])]

    if LOSSES[name][1]:
        assert max(errors) < (1e-2 if is_bfloat16 else 1e-5)
    elif name == "interleaved pairs":  # parts of an even size are right
        assert all(error is None or error < (1e-2 if is_bfloat16 else 1e-5) for error in errors)
    else:
        assert errors == [None] * len(errors)


def test_weights_in_16_bits_are_split_only_on_the_users_word():
    model, batch = nn.Linear(8, 8).bfloat16(), torch.randn(8, 8).bfloat16()
    loss_fn = refusing(lambda part: model(part).square().mean(), 4, len)

    with pytest.raises(torch.OutOfMemoryError) as raised:
        oomwise.Guard(model).backward(loss_fn, batch)

    assert "16-bit weights" in raised.value.__notes__[-1]
    assert oomwise.Guard(model, separable=True).backward(loss_fn, batch) > 0
