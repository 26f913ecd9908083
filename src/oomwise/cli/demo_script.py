"""A small language model whose training loop has a common memory bug."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4000))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

confidences = []
for step in range(1, 61):
    tokens = torch.randint(0, 200, (512,))
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits, tokens + 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    confidences.append(logits.softmax(-1).amax(-1).mean())
    if step % 30 == 0:
        print(f"step {step}: loss {loss.item():.3f}, confidence {sum(confidences[-10:]) / 10:.2f}", flush=True)
