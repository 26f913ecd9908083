"""What workers copy of a list, of `share` and of an Arrow table, and what reading each costs."""

import gc
import json
import random
import resource
import statistics
import subprocess
import sys
import time

import psutil
import torch
from torch.utils.data import DataLoader

import oomwise

MIB = 2**20
RECORDS = {
    "ids": lambda index: {"input_ids": [(index + place) % 30_000 for place in range(24)], "label": index % 2},
    "tensors": lambda index: {"input_ids": torch.arange(index, index + 24) % 30_000, "label": torch.tensor(index % 2)},
}


def arrow(records):
    import datasets

    return datasets.Dataset.from_list(list(records))


WAYS = {"list": list, "share": lambda records: oomwise.share(records), "Arrow": arrow}


def make(way, kind, count):
    return WAYS[way](map(RECORDS[kind], range(count)))


def private_bytes(process):
    """Anonymous pages that it alone has. USS would also count shared records that no other worker has read yet."""
    return sum(one.private_dirty for one in process.memory_maps() if "memfd" not in one.path)


def read_all(rows):
    """As a collate function does, which touches every token."""
    return len(
        [list(row["input_ids"]) if type(row["input_ids"]) is list else row["input_ids"].tolist() for row in rows]
    )


def workers_bytes(data, workers):
    """After each worker has read its share of a shuffled epoch."""
    order = torch.randperm(len(data)).numpy()
    batches = [order[start : start + 1000] for start in range(0, len(order), 1000)]
    options = {"num_workers": workers, "persistent_workers": True, "collate_fn": read_all}
    loader = DataLoader(data, batch_sampler=batches, **options)
    assert sum(loader) == len(data)
    return sum(map(private_bytes, psutil.Process().children()))


def memory(way, kind, count, workers):
    _ = oomwise.share
    idle_bytes, before = workers_bytes([RECORDS[kind](0)] * 1000 * workers, workers), psutil.Process().memory_info().rss
    data = make(way, kind, count)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    gc.collect()
    buffer_bytes = len(data._data) if way == "share" else 0
    indices, began = [random.randrange(count) for _ in range(20_000)], time.perf_counter()
    for index in indices:
        data[index]
    read_us = (time.perf_counter() - began) / len(indices) * 1e6
    cells = (peak_bytes + buffer_bytes, workers_bytes(data, workers) - idle_bytes, idle_bytes)
    return [*(f"{size / MIB:,.0f} MiB" for size in cells), f"{read_us:.1f} µs"]


def epochs():
    """A small classifier, with the data read in the training process, where its cost shows most."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Embedding(30_000, 32), torch.nn.TransformerEncoderLayer(32, 2, 128, 0.0))
    optimizer, sets = torch.optim.SGD(model[1].parameters(), 0.01), {way: make(way, "ids", 6400) for way in WAYS}
    model[0].requires_grad_(False)

    def epoch_s(data):
        began = time.perf_counter()
        for ids in DataLoader(data, 32, True, collate_fn=lambda rows: torch.tensor([row["input_ids"] for row in rows])):
            model(ids).square().mean().backward()
            optimizer.step()
        return time.perf_counter() - began

    rounds = [{way: epoch_s(data) for way, data in sets.items()} for _ in range(9)]
    for way in ("share", "Arrow"):
        print(f"An epoch on {way}: {statistics.median(one[way] / one['list'] for one in rounds):.3f}× the list's")


def main():
    print("| Way | Records | Count | Workers | Peak to build | Workers grew by | Idle workers | One read |")
    cases = [(way, "ids", 1_000_000, 4) for way in WAYS] + [(way, "tensors", 300_000, 4) for way in ("list", "share")]
    for case in [*cases, ("share", "ids", 10_000_000, 80)]:
        cells = json.loads(subprocess.check_output([sys.executable, "-W", "ignore", __file__, json.dumps(case)]))
        print(f"| {' | '.join(map(str, [*case, *cells]))} |", flush=True)
    epochs()


if __name__ == "__main__":
    print(json.dumps(memory(*json.loads(sys.argv[1])))) if sys.argv[1:] else main()
