"""Resumes within the memory that it trained in. Run this twice:

oomwise run --simulate-gpu 340MiB examples/dies_on_resume_cured.py
"""

import os

import torch
from torch import nn

import oomwise

PATH = "checkpoint.pt"

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))).to(device)
optimizer = torch.optim.AdamW(model.parameters())

if os.path.exists(PATH):
    oomwise.load_checkpoint(PATH, model=model, optimizer=optimizer)

for _ in range(4):
    loss = model(torch.randn(16, 2048, device=device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

oomwise.save_checkpoint(PATH, model=model, optimizer=optimizer)
