import pytest
from log_samples import GIB, causes, explain, words

START = (
    "ValueError: Free memory on device {}({}/100.0 GiB) on startup is less than desired GPU memory utilization "
    "(0.9, 90.0 GiB). Decrease GPU memory utilization or reduce GPU memory used by other processes."
)
UNBALANCED = "The memory capacity is unbalanced. Some GPUs may be occupied by other processes."


@pytest.mark.parametrize("device", ["", "cuda:0 "])
@pytest.mark.parametrize(
    ("free", "says"), [(61.5, "utilization=0.59"), (12.0, "utilization=0.1"), (11.5, "too little")]
)
def test_the_share_that_would_fit(device, free, says):
    report = explain(START.format(device, free))

    assert [finding.cause for finding in report.findings] == ["engine-share-taken"]
    assert (report.figures["free"], report.figures["capacity"]) == (free * GIB, 100 * GIB)
    assert says in words(report.findings[0])


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("AssertionError: Error in memory profiling. Initial free memory 20 GiB, current", ["engine-share-taken"]),
        (f"ValueError: {UNBALANCED}", ["engine-share-taken"]),
        (f"[2031-01-01 10:00:00 TP0] {UNBALANCED}", []),
        ("INFO Free memory on device (78.6/79.1 GiB) on startup. Desired GPU memory utilization is (0.9, 71 GiB).", []),
    ],
)
def test_only_an_error_counts(log, expected):
    assert causes(log) == expected
