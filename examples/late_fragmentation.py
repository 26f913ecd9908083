"""Runs out of memory late, with over a third of the device unused. An average of the weights lands inside a segment
that the logits used, and the rest of it is too small once the sequences get longer.

oomwise run --simulate-gpu 180MiB examples/late_fragmentation.py
"""

import torch
from torch import nn

VOCABULARY, WIDTH = 32_000, 96

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Embedding(256, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
average = None

for step in range(1, 13):
    tokens = torch.randint(0, 256, (8, 40 if step <= 9 else 44), device=device)
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    if step >= 5:
        weights = model[1].weight.detach()
        average = weights.clone() if average is None else average.lerp_(weights, 0.01)
    optimizer.zero_grad()
