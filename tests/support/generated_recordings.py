"""Writes recordings of jobs that this machine could not run: many nodes, real GPUs, a million steps."""

from oomwise._base.devices import HOST
from oomwise.evidence import records as r
from oomwise.evidence.writer import encode

MIB, GIB = 2**20, 2**30
GPU = "cuda:0"
START = 1_900_000_000.0


class Node:
    """One launch. Each step takes a second."""

    def __init__(self, folder, name="node0", at=0.0, program="torchrun"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.name, self.at, self.launch_id = folder, name, START + at, f"{at:012.1f}-{name}"
        self.write("supervisor", r.Launch(r.FORMAT, self.launch_id, self.at, name, program, 1))
        self.sample(1, 4 * GIB)

    def write(self, role, *records):
        with open(self.folder / f"{self.launch_id}-{role}-{self.name}.oomwise.jsonl", "ab") as file:
            file.writelines(map(encode, records))

    def sample(self, after_s, total, limit=64 * GIB):
        self.write("supervisor", r.Sample(self.at + after_s, total, r.Limit("cgroup", limit), limit - total))

    def rank(self, rank, steps=20, leak=0, holder="kept", device=GPU, after_s=1.0, pid=None, width=1):
        """Leaks that many bytes a step. Returns a function that appends records to the rank's file."""
        pid, began = pid or 100 + (rank or 0), self.at + after_s
        records = [r.Process(r.FORMAT, self.launch_id, began, self.name, pid, "2.13.0", rank)]
        records += [r.Device(device, "cuda", 16 * GIB, f"{self.name}-{rank}")] * (device != HOST)
        site, looked_at = r.SourceSite("train.py:9", f"{holder}.append(x)", accumulates=True), 0
        for step in range(width, steps + 1, width):
            floor, length = GIB + leak * step, 100 + step % 7
            usage = r.Usage(floor, floor, floor + length * MIB, floor + 128 * MIB)
            records.append(
                r.StepBlock(step - width + 1, step, step, began + step, {device: usage}, inputs={"x": [8, length]})
            )
            if step >= 2 * looked_at:
                before = {device: leak * looked_at} if looked_at else None
                holders = [r.Holder(holder, "list", {device: leak * step}, before, step, site=site)] * bool(leak)
                roles = {device: {"parameters": GIB // 2, "gradients": GIB // 2, "other": leak * step}}
                records.append(r.HolderSearch(step, 0, "step", {device: r.Level(floor, floor)}, None, roles, holders))
                looked_at = step
        self.write(f"process-{pid}", *records)
        return lambda *more: self.write(f"process-{pid}", *more)

    def casualty(self, pid, exit_code, after_s):
        self.write(f"launcher-{pid}", r.RankExit(r.FORMAT, self.launch_id, self.at + after_s, pid, exit_code))

    def end(self, after_s=30, exit_code=0, **how):
        self.write("supervisor", r.LaunchEnd(self.at + after_s, exit_code, **how))


def runs_out(after_s, steps=20):
    sizes = {"requested": GIB, "free": 0, "allocated": 15 * GIB, "reserved": 15 * GIB + 512 * MIB}
    failure = r.Failure(steps, GPU, "forward", "train.py:7", **sizes, time=START + after_s)
    return failure, raises("OutOfMemoryError", after_s + 1, steps)


def raises(error, after_s, steps=20):
    levels = {GPU: r.Level(2 * GIB, 2 * GIB)}
    return r.ProcessExit(steps, levels, levels, error, error == "OutOfMemoryError", START + after_s)
