"""Batches are formed under a budget, so the long sample gets one of its own.

oomwise run --simulate-gpu 100MiB examples/long_batch_cured.py
"""

import torch
from torch import nn

import oomwise

device = "cuda" if torch.cuda.is_available() else "cpu"
samples = [torch.randn(3000 if index == 250 else 20 + index % 10, 16) for index in range(320)]
model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 16)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

sampler = oomwise.BudgetSampler([len(sample) for sample in samples], max_tokens=4096)
for batch in torch.utils.data.DataLoader(samples, batch_sampler=sampler, collate_fn=nn.utils.rnn.pad_sequence):
    frames = batch.to(device)
    loss = nn.functional.mse_loss(model(frames), frames)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
