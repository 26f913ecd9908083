"""Classifies the nodes of one large graph, or many small graphs, with PyG."""

import sys

import torch
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GAT, GCN, global_mean_pool

is_whole = sys.argv[1] == "whole"
graphs = FakeDataset(1, 50_000, task="node") if is_whole else FakeDataset(2000, 30, task="graph")
model = (GCN if is_whole else GAT)(graphs.num_features, 256, 3, graphs.num_classes).cuda()
optimizer = torch.optim.Adam(model.parameters())
batches = [graphs[0].cuda()] if is_whole else DataLoader(graphs, 64, shuffle=True)


def predict(batch):
    scores = model(batch.x, batch.edge_index)
    return scores if is_whole else global_mean_pool(scores, batch.batch)


for _ in range(2000):
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(predict(batch.cuda()), batch.y).backward()
        optimizer.step()
    with torch.no_grad():
        print(int((predict(batch).argmax(1) == batch.y).sum()))
