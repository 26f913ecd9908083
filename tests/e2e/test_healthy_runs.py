"""Runs that look like faults, and are not."""

import pytest
from harness import with_prelude

LARGE_MODEL = """
import copy, random
import torch
from torch import nn
random.seed(0)
def build():
    return nn.Sequential(nn.Linear(2048, 4096), nn.ReLU(), nn.Linear(4096, 2048))
def fit(model, steps, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, 2048)).square().mean().backward()
        optimizer.step()
    return optimizer
"""

HEALTHY = {
    "an EMA copy that starts late, and the best weights": LARGE_MODEL
    + """
model = build()
optimizer = fit(model, 4)
ema = copy.deepcopy(model)
for epoch in range(4):
    fit(model, 2, optimizer)
    with torch.no_grad():
        for mean, weight in zip(ema.parameters(), model.parameters()):
            mean.lerp_(weight, 0.1)
        ema(torch.randn(2, 2048))
    best = copy.deepcopy(model.state_dict())
""",
    "trials that keep only the best model": LARGE_MODEL
    + """
best = None
for trial in range(6):
    model = build()
    fit(model, 2)
    if trial in (0, 2, 3):
        best = model
""",
    "a sweep over ever wider models": """
import torch
from torch import nn
for width in range(512, 3600, 384):
    model = nn.Sequential(nn.Linear(2048, width), nn.ReLU(), nn.Linear(width, 2048))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 2048)).square().mean().backward()
        optimizer.step()
""",
    "a resume that drops its checkpoint, beside a dataset that stays": LARGE_MODEL
    + """
def first_run():
    model = build()
    torch.save({"model": model.state_dict(), "optimizer": fit(model, 1).state_dict()}, "last.pt")
    torch.save({"features": torch.ones(20_000, 2048)}, "data.pt")
first_run()
data = torch.load("data.pt")
model = build()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
saved = torch.load("last.pt")
model.load_state_dict(saved["model"])
optimizer.load_state_dict(saved["optimizer"])
del saved
fit(model, 4, optimizer)
""",
    "loaded weights that are in use: a teacher, and a running mean": LARGE_MODEL
    + """
torch.save(build().state_dict(), "teacher.pt")
teacher, model = build().eval(), build()
weights = torch.load("teacher.pt")
teacher.load_state_dict(weights, assign=True)
means = torch.load("teacher.pt")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(5):
    x = torch.randn(2, 2048)
    output = model(x)
    with torch.no_grad():
        target = teacher(x)
        for name, weight in model.state_dict().items():
            means[name].lerp_(weight, 0.1)
    (output - target).square().mean().backward()
    optimizer.step()
""",
    "varied lengths, then sorted ones": """
import random
import torch
from torch import nn
random.seed(1)
model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 4096))
optimizer = torch.optim.Adam(model.parameters())
for length in [*range(16, 512, 12), *(random.randint(16, 512) for _ in range(40))]:
    tokens = torch.randint(0, 100, (8, length))
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
""",
    "training in eval mode, and gradients of inputs": """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(16, 256), *[nn.Tanh() for _ in range(12)], nn.Linear(256, 4)).eval()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    model(torch.randn(20_000, 16)).mean().backward()
    optimizer.step()
gradients = torch.autograd.grad(model(torch.randn(40_000, 16)).mean(), list(model.parameters()))
""",
    "a buffer that fills and stops, with nothing in the source to say so": with_prelude("""
        replay = []
        for step in range(200):
            train_step()
            if step < 60:
                replay.append(torch.ones(2**19))
        """),
    "rollouts that are used and dropped": with_prelude("""
        rollout = []
        for update in range(4):
            for _ in range(60):
                with torch.no_grad():
                    rollout.append((torch.ones(2**19), net(torch.randn(1, 32))))
            for _ in range(4):
                train_step()
            rollout = []
        """),
    "a list that each epoch starts afresh": with_prelude("""
        for epoch in range(3):
            batches = []
            for step in range(50):
                train_step()
                batches.append(torch.ones(2**19))
        """),
    "numbers logged at every step": with_prelude("""
        history = []
        for step in range(3000):
            history.append({"step": step, "loss": train_step().item()})
        """),
    "workers over arrays, beside a large model": LARGE_MODEL
    + """
import numpy as np
model = build()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = torch.utils.data.TensorDataset(torch.from_numpy(np.ones((20_000, 2048), np.float32)))
for (rows,) in torch.utils.data.DataLoader(data, batch_size=500, shuffle=True, num_workers=2):
    fit(model, 1, optimizer)
""",
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.variant(after=1)
def test_no_finding(project, name):
    result = project.run(HEALTHY[name], "--strict")

    assert (result.causes, result.report["out_of_memory"]) == ([], False)
    assert "no memory problem found" in result.stderr


def test_a_bounded_buffer_that_is_still_filling_gets_no_warning(project):
    result = project.run(
        with_prelude("""
        import collections, time
        recent = collections.deque(maxlen=100)
        for step in range(60):
            train_step()
            recent.append(torch.ones(2**19))
            time.sleep(0.02)
        """)
    )

    assert result.causes == []
    assert "bounded at 100 items" in result.notes
    assert "a step, held by" not in result.stderr


def test_growth_that_may_level_off_is_said_to_be_so(project):
    result = project.run(
        with_prelude("""
        class Ring:
            def __init__(self, capacity):
                self.items, self.capacity = [], capacity
            def push(self, item):
                if len(self.items) >= self.capacity:
                    self.items.pop(0)
                self.items.append(item)
        ring = Ring(1000)
        for step in range(60):
            train_step()
            ring.push(torch.ones(2**19))
        """)
    )

    assert result.causes == []
    assert "`ring.items` grew" in result.notes and "may yet level off" in result.notes
