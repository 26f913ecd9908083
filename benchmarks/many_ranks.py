"""The time and peak memory of `explain` on 1,024 ranks: one real leaking rank, copied to 128 nodes of eight."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NODES, RANKS_PER_NODE = 128, 8
STEP_COUNTS = (2_000, 100_000)
LEAKED_BYTES = 256 * 2**20
OOMWISE = [sys.executable, "-m", "oomwise"]


def train(steps):
    import torch

    torch.set_num_threads(1)
    model, kept = torch.nn.Linear(64, 64), []
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        model(torch.ones(8, 20 + step * 7919 % 80, 64)).mean().backward()
        optimizer.step()
        kept.append(torch.ones(LEAKED_BYTES // steps // 4))


def copy_to_cluster(original, cluster):
    for role, copies in (("supervisor", 1), ("process", RANKS_PER_NODE)):
        first_line, rest = next(original.glob(f"*-{role}-*.jsonl")).read_text().split("\n", 1)
        header = json.loads(first_line)
        for number in range(NODES * copies):
            node, pid = f"node{number // copies}", header["pid"] + number % copies
            launch = f"{header['launch_id']}{node}"
            changes = {"launch_id": launch, "node": node, "pid": pid} | ({"rank": number} if role == "process" else {})
            text = f"{json.dumps(header | changes)}\n{rest}"
            (cluster / f"{launch}-{role}-{node}-{pid}-0.oomwise.jsonl").write_text(text)


def measure(*arguments):
    began = time.perf_counter()
    with subprocess.Popen(
        [*OOMWISE, "explain", "--json", *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        report = json.load(child.stdout)
        _, _, usage = os.wait4(child.pid, 0)
    (finding,) = report["findings"]
    assert (finding["holder"], len(finding["ranks"])) == ("train(): kept", NODES * RANKS_PER_NODE), finding
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def main():
    for steps in STEP_COUNTS:
        with tempfile.TemporaryDirectory() as original, tempfile.TemporaryDirectory() as cluster:
            subprocess.run([*OOMWISE, "run", "--out", original, __file__, str(steps)], capture_output=True, check=True)
            copy_to_cluster(Path(original), Path(cluster))
            size_mb = sum(file.stat().st_size for file in Path(cluster).iterdir()) / 1e6
            plain, with_page = measure(cluster), measure("--html", f"{original}/report.html", cluster)
            print(f"{steps:,} steps, {size_mb:.0f} MB: {plain}; with --html {with_page}", flush=True)


if __name__ == "__main__":
    train(int(sys.argv[1])) if sys.argv[1:] else main()
