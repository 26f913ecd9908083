"""Training loops that no split or second try could keep exact. Each returns its losses, weights and buffers."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH = 64


class Tower(nn.Module):
    """A block saves about 3.5 MiB for 4,096 rows."""

    def __init__(self, depth, reentrant=None):
        super().__init__()
        parts = (lambda: nn.Linear(WIDTH, WIDTH), lambda: nn.BatchNorm1d(WIDTH), nn.Tanh, lambda: nn.Dropout(0.1))
        self.blocks = nn.ModuleList(nn.Sequential(*(make() for make in parts)) for _ in range(depth))
        self.reentrant = reentrant

    def forward(self, x):
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return x


def rows(count=4096):
    return torch.randn(count, WIDTH, device="cuda")


def results(losses, *models):
    state = (one.detach().cpu().flatten().double() for model in models for one in model.state_dict().values())
    return torch.cat([torch.tensor(losses, dtype=torch.float64), *state, torch.rand(1).double()])


def contrastive(depth=16, reentrant=None, autocast=False, accumulation=1, counts=(4096, 4096), wrap=lambda net: net):
    """It has BatchNorm, dropout, in-batch negatives and hooks on gradients."""
    torch.manual_seed(0)
    net, losses = wrap(Tower(depth, reentrant).cuda()), []
    adam = torch.optim.Adam(net.parameters())
    next(net.parameters()).register_hook(lambda gradient: gradient / (1 + gradient.norm()))
    for count in counts:
        for _ in range(accumulation):
            with torch.autocast("cuda", torch.bfloat16) if autocast else contextlib.nullcontext():
                features = net(rows(count).requires_grad_())
                features.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
                first, second = features.view(2, 16, -1, WIDTH).mean(2)
                loss = F.cross_entropy(first @ second.T, torch.arange(16, device="cuda"))
            loss.backward()
            losses.append(loss.item())
        adam.step()
        adam.zero_grad()
    return results(losses, net)


def adversarial():
    """The generator's graph outlives the critic's step, and a gradient penalty has a second backward pass."""
    torch.manual_seed(0)
    generator, critic, losses = Tower(16).cuda(), Tower(3).cuda(), []
    optimizers = [torch.optim.Adam(one.parameters()) for one in (critic, generator)]
    for _ in range(2):
        fake, real = generator(rows()), rows().requires_grad_()
        (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        (critic(fake.detach()).mean() + slope.square().mean()).backward()
        del slope
        optimizers[0].step()
        (loss := -critic(fake).mean()).backward()
        optimizers[1].step()
        losses.append(loss.item())
    return results(losses, generator, critic)
