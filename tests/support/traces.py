"""Makes snapshots by running small jobs on the allocator model."""

import pickle

from oomwise.allocator.driver import Driver
from oomwise.allocator.settings import parse_settings
from oomwise.allocator.tracer import TracedAllocator

MIB = 2**20
TORCH = "/env/lib/python3.11/site-packages/torch"
IN_OPTIMIZER = [(f"{TORCH}/optim/adam.py", 60, "adam"), (f"{TORCH}/optim/optimizer.py", 485, "wrapper")]


class Job:
    def __init__(self, capacity_mib=None, conf="", most_events=None, counts_down=False):
        driver = Driver(capacity_mib and capacity_mib * MIB, 1 << 60, counts_down)
        self.allocator = TracedAllocator(parse_settings(conf), driver, most_events)

    def at(self, line, under=(), file="/work/train.py"):
        stack = [("??", 0, "at::empty"), *under, (file, line, "main"), ("<frozen runpy>", 88, "_run_code")]
        self.allocator.frames = [dict(zip(("filename", "line", "name"), frame, strict=True)) for frame in stack]
        return self

    def new(self, size_mib, **options):
        return self.allocator.allocate(int(size_mib * MIB), **options)

    def free(self, *blocks):
        for block in blocks:
            self.allocator.free(block)

    def step(self, keep=lambda: None):
        activations = [self.at(10).new(30) for _ in range(4)]
        keep()
        self.free(*activations)
        self.free(self.at(14, IN_OPTIMIZER).new(8))

    def snapshot(self):
        return self.allocator.snapshot()


def fragmented(capacity_mib=1000, last_mib=400, **options):
    """Three large segments are each left with one small block in them, and then a larger request fails."""
    job = Job(capacity_mib, **options)
    job.free(*[job.at(21).new(300) for _ in range(3)])
    fillers = [(job.at(22).new(12), job.at(23).new(288))[1] for _ in range(3)]
    job.free(*fillers)
    job.last = job.at(30).new(last_mib)
    return job


def dump(folder, snapshot, name="snapshot.pickle", protocol=4):
    path = folder / name
    path.write_bytes(pickle.dumps(snapshot, protocol))
    return path
