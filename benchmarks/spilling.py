"""What `protect()` costs on steps that fit and on steps that spill, beside checkpointing and always-on offloading.

On a CUDA device it runs all of that. Without one it uses the simulated GPU, and leaves out the comparison.
"""

import contextlib
import ctypes
import gc
import os
import statistics
import time
import timeit

import psutil
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import oomwise
from oomwise.cures.spill.spilling import Spilling
from oomwise.frameworks.common.protection_state import process

PAIRS, RESCUES, STEP_S = 100, 1000, 0.1
HAS_CUDA = torch.cuda.is_available()


class Encoder(nn.Module):
    def __init__(self, width, depth, is_checkpointed=False):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True) for _ in range(depth))
        self.layers, self.width, self.is_checkpointed = nn.ModuleList(layers), width, is_checkpointed

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.is_checkpointed else layer(x)
        return x.square().mean()


def timer_of(model, length, context=contextlib.nullcontext):
    optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=1e-6)

    def step_s(rows):
        began = time.perf_counter()
        with context():
            loss = model(torch.randn(rows, length, model.width, device="cuda"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    return step_s


def time_steps_that_fit():
    """Plain and protected steps take turns on one model."""
    step_s, rows = timer_of(Encoder(256, 4), 64), 1
    while min(step_s(rows) for _ in range(4)) < 0.8 * STEP_S and rows < 1024:
        rows = int(1.3 * rows) + 1

    def timed(is_protected):
        process.protects_everything = is_protected
        return step_s(rows)

    pairs = [{way: timed(way) for way in (turn % 2 == 0, turn % 2 == 1)} for turn in range(PAIRS + 4)][4:]
    low, median, high = statistics.quantiles([pair[True] / pair[False] for pair in pairs], n=4)
    plain_ms = 1000 * statistics.median(pair[False] for pair in pairs)
    print(f"Steps of {plain_ms:.0f} ms that fit: {median:.3f}× ({low:.3f} to {high:.3f})")
    process.protects_everything = True


def time_being_ready():
    def operator_s():
        return min(timeit.repeat(lambda: x * x, number=2000)) / 2000

    x, spilling = torch.ones(4, device="cuda" if HAS_CUDA else "cpu", requires_grad=True), Spilling()
    plain_s = operator_s()
    spilling.start()
    print(f"Being ready adds {1e6 * (operator_s() - plain_s):.0f} µs to an operator that saves two tensors")
    spilling.stop()


@contextlib.contextmanager
def capped(size_bytes):
    gc.collect()
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size_bytes) / total_bytes)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def grow_over_rescues():
    """Each step saves half as much again as the device has room for."""
    scale = 8 if HAS_CUDA else 1  # cuBLAS takes a segment of its own
    model, levels = nn.Sequential(nn.Linear(1, 256), *[nn.Tanh()] * 12).cuda(), []
    optimizer = torch.optim.SGD(model.parameters())
    with capped(scale * 8 * 2**20):
        for rescue in range(RESCUES + 100):
            model(torch.ones(scale * 1024, 1, device="cuda")).sum().backward()
            optimizer.step()
            if rescue in (99, RESCUES + 99):
                gc.collect()
                ctypes.CDLL(None).malloc_trim(0)
                levels.append(
                    (psutil.Process().memory_info().rss, len(gc.get_objects()), torch.cuda.memory_allocated())
                )
    host, objects, device = (last - first for first, last in zip(*levels, strict=True))
    print(
        f"Over {RESCUES:,} rescues: {host:+,} bytes on the host, {objects:+} objects, {device:+,} bytes on the device"
    )


def compare_ways():
    def offloading():
        return torch.autograd.graph.save_on_cpu(pin_memory=True)

    ways = {
        "Plain": (False, False),
        "protect()": (True, False),
        "Checkpointing": (False, True),
        "Offloading": (False, False),
    }
    batches = 8, 24, 48
    print(f"| On 4 GiB | {' | '.join(f'{rows} rows' for rows in batches)} |\n|---|---|---|---|")
    for name, (process.protects_everything, is_checkpointed) in ways.items():
        cells = []
        for rows in batches:
            with capped(4 * 2**30):
                step_s = timer_of(
                    Encoder(512, 12, is_checkpointed),
                    512,
                    offloading if name == "Offloading" else contextlib.nullcontext,
                )
                try:
                    cells.append(f"{1000 * statistics.median([step_s(rows) for _ in range(8)][4:]):.0f} ms")
                except torch.OutOfMemoryError:
                    cells.append("Out of memory")
                del step_s
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    torch.set_num_threads(1)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":0:0")
    time_being_ready()
    oomwise.protect()
    with contextlib.nullcontext() if HAS_CUDA else oomwise.simulated_gpu("8GiB"):
        time_steps_that_fit()
        grow_over_rescues()
    if HAS_CUDA:
        compare_ways()


if __name__ == "__main__":
    main()
