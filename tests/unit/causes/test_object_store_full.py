import pytest
from log_samples import causes


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("ray.exceptions.ObjectStoreFullError: Failed to put object 00ff in object store", ["object-store-full"]),
        ("The local object store is full of objects that are still in scope and cannot be", ["object-store-full"]),
        ("OutOfDiskError: because the local object store is full and the local disk's use", ["object-store-full"]),
        ("    except ray.exceptions.ObjectStoreFullError:", []),
        ("(raylet) Spilled 4096 MiB, 12 objects, write throughput 900 MiB/s.", []),
    ],
)
def test_a_log(log, expected):
    assert causes(log) == expected
