"""A training run that takes turns: for each number on its input it takes that many steps, and prints their cost."""

import contextlib
import os
import resource
import sys
import time

import torch
from torch import nn

# Width, rows and layers that take about that long on one core.
SIZES = {"2ms": (64, 32, 8), "100ms": (1024, 192, 6)}
# On a GPU the short step is all launch cost. The long one's time depends on the card.
CUDA_SIZES = {"2ms": (64, 32, 12), "100ms": (4096, 8192, 6)}


def open_tool(name, model, optimizer):
    """The tool's context, and what it needs called after each step."""
    if name == "torch.profiler":
        schedule = torch.profiler.schedule(wait=0, warmup=0, active=10**6)
        profiler = torch.profiler.profile(profile_memory=True, record_shapes=True, with_stack=True, schedule=schedule)
        return profiler, profiler.step
    if name == "MemTracker":
        from torch.distributed._tools.mem_tracker import MemTracker

        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        return tracker, tracker.reset_mod_stats
    return contextlib.nullcontext(), lambda: None


def main(size, tool, device):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores of a shared machine differ in speed
    torch.set_num_threads(1)
    torch.manual_seed(0)
    width, rows, layers = (SIZES if device == "cpu" else CUDA_SIZES)[size]
    model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-6)
    batch = torch.randn(rows, width, device=device)
    context, after_step = open_tool(tool, model, optimizer)
    with context:
        for line in sys.stdin:
            began = time.perf_counter()
            for _ in range(int(line)):
                loss = model(batch).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                after_step()
            loss.item()  # waits for the device
            seconds = time.perf_counter() - began
            print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
