import pytest
from cause_evidence import Run, code, explain_job, names
from log_samples import MAIN, explain, message, traceback
from traces import Job


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"live": 4900, "free": 5000}, "undetermined"),
        ({"live": 4900, "free": 4999}, "device-full"),
        ({"live": 4900, "free": 5000, "request": 5000}, "undetermined"),
        ({"live": 4900, "free": 5000, "request": 5001}, "device-full"),
        ({"live": None}, "undetermined"),
        ({"live": 8799, "unused": None}, "undetermined"),
        ({"live": 8800, "unused": None}, "device-full"),
        ({"device": "cuda:1"}, "undetermined"),
    ],
)
def test_a_recorded_failure_that_its_figures_do_not_explain(figures, expected):
    (finding,) = Run().fails(**figures).explain().findings
    assert (finding.cause, "--trace" in finding.fix) == (expected, expected == "undetermined")


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"request": None, "live": 7975, "free": None}, "undetermined"),
        ({"request": None, "live": 7976, "free": None}, "device-full"),
        ({"request": None, "live": 7000, "free": 1925}, "undetermined"),
        ({"request": None, "live": 7000, "free": 1924}, "device-full"),
        ({"request": None, "live": 5000, "unused": 4900}, "undetermined"),
        ({"live": 3675, "free": None}, "undetermined"),
        ({"live": 3676, "free": None}, "device-full"),
    ],
)
def test_a_device_that_was_far_from_full_is_not_called_full(figures, expected):
    assert names(Run().fails(**figures).explain()) == [expected]


def test_waste_that_explains_the_death_takes_its_place():
    assert names(Run().grow(100).fails(live=None).explain()) == ["leak"]


@pytest.mark.parametrize(("free", "expected"), [(12, "undetermined"), (11.99, "device-full")])
def test_a_log_with_half_the_device_free(free, expected):
    assert names(explain(message(free=free, live=11))) == [expected]


@pytest.mark.parametrize(
    ("function", "error", "confidence", "words"),
    [
        ("f", "CUDA error: out of memory", "measured", "too few figures"),
        ("pin_memory", "CUDA error: out of memory", "measured", "pinning host memory"),
        ("f", "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "possible", "A bad index"),
    ],
)
def test_a_log_with_no_figures(function, error, confidence, words):
    (finding,) = explain(traceback(MAIN, f"/work/run/fit.py:9 {function} f()") + f"RuntimeError: {error}\n").findings
    assert (finding.cause, finding.confidence) == ("undetermined", confidence)
    assert words in " ".join([finding.summary, *finding.evidence])
    assert code(finding) == "oomwise run /work/run/fit.py"


@pytest.mark.parametrize(("capacity", "expected"), [(3070, "undetermined"), (3072, "oversized-request")])
def test_a_snapshot_of_a_process_that_had_less_than_any_card(capacity, expected):
    job = Job(capacity)
    job.at(7).new(100)
    job.at(8).new(4000)
    assert names(explain_job(job)) == [expected]
