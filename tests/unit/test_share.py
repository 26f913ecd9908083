"""Records in one buffer, by `share` and by `--protect`."""

import copy
import pickle
import sys

import numpy as np
import pytest
import torch
from harness import can_unshare, with_small_disk
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import oomwise
from oomwise.cures.shared_data import dataset_lists
from oomwise.frameworks import protect
from oomwise.frameworks.common import dataloader_workers
from oomwise.frameworks.common.protection_state import ProtectionState, trainer_running

ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
RECORDS = st.recursive(
    ATOMS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3), max_leaves=6
)


@given(st.lists(RECORDS, max_size=8), st.slices(8))
def test_a_list_reads_as_it_was(records, cut):
    shared = oomwise.share(iter(records))

    assert (list(shared), shared[cut], len(shared)) == (records, records[cut], len(records))
    assert [shared[index] for index in np.arange(-len(records), 0)] == records
    assert list(pickle.loads(pickle.dumps(shared))) == list(copy.deepcopy(shared)) == records
    with pytest.raises(IndexError):
        shared[len(records)]


@given(st.dictionaries(ATOMS | st.tuples(ATOMS, ATOMS), RECORDS, max_size=8), ATOMS)
def test_a_dict_reads_as_it_was(records, other):
    shared = oomwise.share(records)

    assert list(shared.items()) == list(records.items())
    assert shared.get(other, "absent") == records.get(other, "absent")


def test_a_view_takes_only_its_own_bytes():
    rows = torch.randn(100, 1000)
    records = [{"x": row[::100].bfloat16(), "y": row[0], "z": row[:6].view(2, 3).T, "none": row[:0]} for row in rows]

    shared = oomwise.share(records)

    torch.testing.assert_close(list(shared), records, rtol=0, atol=0)
    assert len(pickle.dumps(oomwise.share([record["z"] for record in records]))) < 20_000


@pytest.mark.parametrize("write", ["shared[0] = 1", "del shared[0]", "shared.append(1)", "shared.update(a=1)"])
def test_writing_is_a_clear_error(write):
    for records in ([0], {0: 0}):
        with pytest.raises(TypeError, match="read-only: change them before"):
            exec(write, {"shared": oomwise.share(records)})


def test_bad_records_are_named():
    with pytest.raises(oomwise.OomwiseError, match="record 1 cannot be shared"):
        oomwise.share([0, lambda: 0])
    with pytest.raises(oomwise.OomwiseError, match="got one str"):
        oomwise.share("train.jsonl")


@pytest.mark.skipif(not can_unshare(), reason="needs a mount namespace")
def test_spawned_workers_map_the_same_memory_with_a_tiny_dev_shm(project):
    script = project.write("""
        import multiprocessing, os, oomwise
        def read(shared, results):
            line = next(line for line in open("/proc/self/maps") if "oomwise-records" in line)
            results.send((shared["key 999"][:2], line.split()[4]))
        if __name__ == "__main__":
            shared = oomwise.share({f"key {number}": bytes([number % 256]) * 20_000 for number in range(1000)})
            ours, theirs = multiprocessing.Pipe()
            read(shared, theirs)
            for method in ("fork", "spawn", "forkserver"):
                multiprocessing.get_context(method).Process(target=read, args=(shared, theirs)).start()
            print(len({ours.recv() for _ in range(4)}), os.listdir("/dev/shm"))
    """)

    done = project.call([*with_small_disk("/dev/shm", "1m"), sys.executable, script])

    assert done.stdout == "1 []\n", done.stderr


@pytest.mark.parametrize(
    ("make", "is_found"),
    [
        (lambda common: {"label": "cat", "size": (1, 2), "ids": torch.ones(2)}, True),
        (lambda common: {"settings": common["settings"]}, False),
        (lambda common: common["live"][0], False),
        (lambda common: common["live"].numpy()[0], False),
    ],
)
def test_only_records_that_copy_faithfully_are_shared_unasked(make, is_found, monkeypatch):
    monkeypatch.setattr(dataset_lists, "_SMALLEST_BYTES", 1)
    common = {"settings": {"epoch": 0}, "live": torch.zeros(2, 2).share_memory_()}

    loader = DataLoader([make(common) for _ in range(1000)])

    assert bool(list(dataset_lists.large_lists(loader))) == is_found


class Counting(torch.utils.data.Dataset):
    """`changes` says which reads change their record."""

    def __init__(self, changes):
        self.records, self.changes = [{"reads": [0], "index": index} for index in range(2000)], changes

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        if index == 7 and self.changes == "the list":
            self.records[index] = {"reads": [self.records[index]["reads"][0] + 1], "index": -1}
        if self.changes == "all" or (self.changes == "one" and index == 7):
            self.records[index]["reads"][0] += 1
        return self.records[index]["reads"][0], self.records[index]["index"], type(self.records).__name__


@pytest.mark.parametrize("changes", [None, "all", "one", "the list"])
def test_protected_workers_read_what_they_would_have(changes, monkeypatch, capfd):
    monkeypatch.setattr(dataset_lists, "_SMALLEST_BYTES", 0)
    monkeypatch.setattr(dataloader_workers, "_said", set())
    protect._patch_torch()

    def epochs(protection):
        data = Counting(changes)
        loader, found = DataLoader(Subset(data, range(2000)), 2, sampler=[7, 1, 7, 2, 7, 7], num_workers=1), []
        for _ in range(2):
            with trainer_running(protection):
                batches = list(loader)
            found += [(reads.tolist(), indices.tolist()) for reads, indices, _ in batches]
            data.records[1]["index"] = 99
        assert type(data.records) is list
        return found, batches[0][2][0]

    (expected, _), (found, kind) = epochs(None), epochs(ProtectionState())

    assert found == expected and kind == ("list" if changes == "all" else "CopyOnWriteList")
    assert capfd.readouterr().err.count("did not share" if changes == "all" else "shared `Counting.records`") == 1
