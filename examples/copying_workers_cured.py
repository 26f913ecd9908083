"""The records are in one buffer, which the workers only read.

oomwise run --host-limit 700MiB examples/copying_workers_cured.py
"""

import torch
from torch import nn

import oomwise

records = oomwise.share({"text": f"{index:0800}", "label": index % 2} for index in range(150_000))


def collate(rows):
    return torch.tensor([[len(row["text"]) / 800] for row in rows]), torch.tensor([row["label"] for row in rows])


model = nn.Linear(1, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for lengths, labels in torch.utils.data.DataLoader(records, 100, shuffle=True, num_workers=6, collate_fn=collate):
    loss = nn.functional.cross_entropy(model(lengths), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
