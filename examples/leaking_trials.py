"""A search dies on a later trial: a hook that was meant for debugging keeps every model.

oomwise run --simulate-gpu 200MiB examples/leaking_trials.py
"""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
inspectors = []


def objective(learning_rate):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(2))).to(device)
    inspectors.append(lambda: model[0].weight.grad.norm())
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for _ in range(3):
        loss = model(torch.randn(8, 2048, device=device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


print(min([0.001, 0.003, 0.01, 0.03, 0.1], key=objective))
