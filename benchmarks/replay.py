"""How fast `replay` runs, at two lengths of trace, on work with varied sizes and a growing number of live blocks."""

import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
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


def median_s(work, repeats=REPEATS):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(path):
    with open_source(path) as source, gc_paused():
        snapshot = read_snapshot(source)
        workload = Workload(History(snapshot.devices[0], snapshot.settings))
        replayer, events = Replayer(workload), len(workload.history.events)
        assert replayer.as_recorded.departed_at is None
        recorded_s = median_s(lambda: Replayer(workload).as_recorded)
        expandable_s = median_s(lambda: replayer.replay(Settings(expandable=True), None))
    cells = [f"{events:,}", f"{events / recorded_s:,.0f}", f"{events / expandable_s:,.0f}"]
    for arguments in (["explain"], ["replay", "--conf", ""], ["replay"]):
        command = [sys.executable, "-m", "oomwise", *arguments, path]
        cells.append(f"{median_s(lambda line=command: subprocess.run(line, capture_output=True, check=True), 1):.1f} s")
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    print("| Events | Events a second | With expandable segments | `explain` | `replay --conf` | `replay` |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for events in EVENTS:
            write_trace(Path(folder, "trace.pickle"), events)
            measure(Path(folder, "trace.pickle"))


if __name__ == "__main__":
    main()
