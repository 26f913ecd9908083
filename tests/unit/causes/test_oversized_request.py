import pytest
from cause_evidence import Run, explain_job, found, names, predict
from log_samples import causes, message
from traces import Job


@pytest.mark.parametrize(
    ("size", "expected"), [(9000, ("oversized-request", 9000, None)), (8999, ("device-full", None, None))]
)
def test_a_recorded_request_for_nine_tenths_of_the_device(size, expected):
    assert found(Run().fails(size).explain()) == [expected]


@pytest.mark.parametrize(
    ("size", "expected"), [(2500, ["leak", "oversized-request"]), (2499, ["oversized-request", "leak"])]
)
def test_only_a_holder_that_it_could_be_a_copy_of_comes_first(size, expected):
    assert names(Run().grow(size).fails(10_000).explain()) == expected


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (message(request=36, capacity=40, live=38), "oversized-request"),
        (message(request=35.99, capacity=40, live=38), "device-full"),
        ("RuntimeError: CUDA out of memory. Tried to allocate 1024.00 GiB\n", "oversized-request"),
        ("RuntimeError: CUDA out of memory. Tried to allocate 1023.99 GiB\n", "undetermined"),
        ("RuntimeError: CUDA out of memory. Tried to allocate more than 1EB memory.\n", "oversized-request"),
        ("RuntimeError: Invalid buffer size: 20.00 GB\n", "oversized-request"),
    ],
    ids=["90%", "below 90%", "1 TiB", "below 1 TiB", "1 EB", "Metal"],
)
def test_a_log(log, expected):
    assert causes(log) == [expected]


@pytest.mark.parametrize(
    ("capacity", "size", "expected"),
    [(4000, 3600, "oversized-request"), (4000, 3598, "device-full"), (3072, 4000, "oversized-request")],
)
def test_a_snapshot(capacity, size, expected):
    job = Job(capacity)
    job.at(7).new(1000)
    job.at(8).new(size)
    assert names(explain_job(job)) == [expected]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([100, 1000], "oversized-request"),
        ([100, 998], "device-full"),
        ([100, 1000, 898], "oversized-request"),
        ([100, 1000, 900], "device-full"),
    ],
)
def test_fit_blames_a_request_that_fills_the_card_and_is_most_of_the_peak(sizes, expected):
    assert names(predict(sizes)) == [expected]
