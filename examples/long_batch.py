"""Memory is low until one batch is padded to a sample that is a hundred times as long.

oomwise run --simulate-gpu 100MiB examples/long_batch.py
"""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
samples = [torch.randn(3000 if index == 250 else 20 + index % 10, 16) for index in range(320)]
model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 16)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for batch in torch.utils.data.DataLoader(samples, batch_size=16, collate_fn=nn.utils.rnn.pad_sequence):
    frames = batch.to(device)
    loss = nn.functional.mse_loss(model(frames), frames)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
