"""Splits the batch whose logits no longer find a block, with the same gradients.

oomwise run --simulate-gpu 180MiB examples/late_fragmentation_cured.py
"""

import torch
from torch import nn

import oomwise

VOCABULARY, WIDTH = 32_000, 96

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Embedding(256, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
guard = oomwise.Guard(model, separable=True)  # the loss is a mean over rows that do not affect each other
average = None

for step in range(1, 13):
    tokens = torch.randint(0, 256, (8, 40 if step <= 9 else 44), device=device)
    loss = guard.backward(lambda part: nn.functional.cross_entropy(model(part).flatten(0, 1), part.flatten()), tokens)
    optimizer.step()
    if step >= 5:
        weights = model[1].weight.detach()
        average = weights.clone() if average is None else average.lerp_(weights, 0.01)
    optimizer.zero_grad()
