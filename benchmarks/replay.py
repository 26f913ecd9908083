"""The speed of `explain` and `replay` on long traces, beside PyTorch's viewer: benchmarks/replay.py [CUDA_PYTHON]

Given a Python whose torch is built for CUDA, it also reads a trace that PyTorch itself wrote on the null card.
"""

import importlib.util
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from oomwise._base.gc_pause import gc_paused
from oomwise.allocator.driver import Driver
from oomwise.allocator.history import History
from oomwise.allocator.replay import Replayer
from oomwise.allocator.settings import Settings
from oomwise.allocator.tracer import TracedAllocator
from oomwise.allocator.workload import Workload
from oomwise.evidence.snapshots import read_snapshot
from oomwise.evidence.sources import open_source

EVENTS = (200_000, 2_000_000)
REPEATS = 5
OOMWISE = [sys.executable, "-m", "oomwise"]
# By its path, which spares it the import of torch.
VIEWER = [sys.executable, "-I", Path(importlib.util.find_spec("torch").origin).parent / "cuda" / "_memory_viz.py"]
TRAINING = """
import random, sys, torch
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 6).cuda()
optimizer, chance, events = torch.optim.AdamW(model.parameters()), random.Random(0), int(sys.argv[2])
torch.cuda.memory._record_memory_history(max_entries=events, stacks="python")
while torch.cuda.memory_stats()["allocation.all.allocated"] < 0.335 * events:
    model(torch.empty(16, chance.randint(64, 512), 256, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.memory._dump_snapshot(sys.argv[1])
"""


def write_trace(path, events):
    allocator, chance = TracedAllocator(Settings(), Driver(None)), random.Random(0)
    stacks = [
        [{"filename": "train.py", "line": line + depth, "name": "f"} for depth in range(20)] for line in range(500)
    ]
    while len(allocator.trace) < events:
        length, blocks = chance.randint(64, 512), []
        for line, allocator.frames in enumerate(stacks):
            blocks.append(allocator.allocate(length * (512, 4096, 65536, 262144)[line % 4]))
            if line % 3 == 0:
                allocator.free(blocks.pop(chance.randrange(len(blocks))))
        for block in reversed(blocks[5:]):
            allocator.free(block)
    path.write_bytes(pickle.dumps(allocator.snapshot(), 4))


def median_s(work):
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def cost(*command):
    """The command's time and peak memory."""
    began, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def compare_with_viewer(name, path):
    cells = [name, f"{path.stat().st_size / 1e6:,.0f} MB", cost(*OOMWISE, "explain", path)]
    cells += [cost(*VIEWER, "stats", path), cost(*VIEWER, "trace_plot", path, "-o", os.devnull)]
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_replay(path):
    with open_source(path) as source, gc_paused():
        snapshot = read_snapshot(source)
        workload = Workload(History(snapshot.devices[0], snapshot.settings))
        replayer, events = Replayer(workload), len(workload.history.events)
        assert replayer.as_recorded.departed_at is None
        recorded_s = median_s(lambda: Replayer(workload).as_recorded)
        expandable_s = median_s(lambda: replayer.replay(Settings(expandable=True), None))
    cells = [f"{events:,}", f"{events / recorded_s:,.0f}", f"{events / expandable_s:,.0f}"]
    cells += [cost(*OOMWISE, "replay", *options, path).partition(",")[0] for options in (["--conf", ""], [])]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(cuda_python=None):
    with tempfile.TemporaryDirectory() as folder:
        generated = {events: Path(folder, f"{events}.pickle") for events in EVENTS}
        with ProcessPoolExecutor(1) as pool:  # elsewhere, since a command's peak memory starts at its parent's
            list(pool.map(write_trace, generated.values(), generated))
        print("| Trace | File | `explain` | `_memory_viz stats` | `_memory_viz trace_plot` |\n|---|---|---|---|---|")
        for events, path in generated.items():
            compare_with_viewer(f"Generated, {events:,} events", path)
        if cuda_python:
            path, on_card = Path(folder, "real.pickle"), [cuda_python, "-m", "oomwise.null_card"]
            subprocess.run([*on_card, cuda_python, "-c", TRAINING, path, str(EVENTS[-1])], check=True)
            compare_with_viewer(f"PyTorch's, {EVENTS[-1]:,} events", path)
        print("\n| Events | Events a second | With expandable segments | `replay --conf` | `replay` |")
        print("|---|---|---|---|---|")
        for path in generated.values():
            measure_replay(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
