"""The peak and the time of loading and saving, beside plain torch. Each figure comes from a process of its own."""

import contextlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import oomwise

MIB = 2**20
RUNS = 3


def plain_load(path, model, optimizer):
    checkpoint = torch.load(path)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])


WAYS = {
    "torch.load": plain_load,
    "load_checkpoint": lambda path, **objects: oomwise.load_checkpoint(path, **objects),
    "torch.save": lambda path, **objects: torch.save({name: one.state_dict() for name, one in objects.items()}, path),
    "save_checkpoint": lambda path, **objects: oomwise.save_checkpoint(path, **objects),
}


def measure(path, way, device, has_state):
    """21 weights of 16 MiB, and Adam's state: 1,008 MiB."""
    _ = oomwise.load_checkpoint, oomwise.save_checkpoint
    with oomwise.simulated_gpu("8GiB") if device == "cuda" else contextlib.nullcontext():
        model = torch.nn.ParameterList(torch.ones(2048, 2048, device=device) for _ in range(21))
        optimizer = torch.optim.Adam(model.parameters())
        for weight in model if has_state else ():
            moments = {name: torch.ones_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
        weight = moments = None
        began = time.perf_counter()
        WAYS[way](path, model=model, optimizer=optimizer)
        seconds = time.perf_counter() - began
        if device == "cuda":
            return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), seconds
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - psutil.Process().memory_info().rss, seconds


def report(path, way, device, has_state):
    command = [sys.executable, __file__, json.dumps([str(path), way, device, has_state])]
    peaks, times = zip(*(json.loads(subprocess.check_output(command)) for _ in range(RUNS)), strict=True)
    cells = way, device, has_state, f"{max(0, *peaks) / MIB:,.0f} MiB", f"{statistics.median(times):.2f} s"
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    print("| Way | Device | Optimizer has state | Peak above what is live afterwards | Time |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "last.pt")
        for way in ("torch.save", "save_checkpoint"):
            report(path, way, "cpu", True)
        for device, has_state in (("cpu", False), ("cpu", True), ("cuda", True)):
            for way in ("torch.load", "load_checkpoint"):
                report(path, way, device, has_state)


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1])))) if sys.argv[1:] else main()
