import pytest
from cause_evidence import Run, code, explain_job, found, names, predict
from log_samples import explain, message
from traces import Job

LIFT = "torch.cuda.set_per_process_memory_fraction(1.0)"


@pytest.mark.parametrize(
    ("allowed", "live", "free", "expected"),
    [
        (9899, 9800, 100, ("memory-cap", 101, None)),
        (9900, 9800, 100, ("device-full", None, None)),
        # The request is for 200, and 100 more than is live is reserved.
        (9000, 8611, 199, ("memory-cap", 1000, None)),
        (9000, 8610, 199, ("device-full", None, None)),
        (9000, 8610, 200, ("memory-cap", 1000, None)),
    ],
)
def test_a_recorded_failure_under_a_fraction(allowed, live, free, expected):
    assert found(Run().fails(live=live, free=free, allowed=allowed).explain()) == [expected]


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_the_fix_names_the_backend(kind):
    (finding,) = Run(f"{kind}:0").fails(live=4900, free=5000, allowed=5000).explain().findings
    assert code(finding) == LIFT.replace("cuda", kind)


@pytest.mark.parametrize(("allowed", "expected"), [(23.75, "memory-cap"), (23.77, "device-full")])
def test_a_log(allowed, expected):
    assert names(explain(message(clauses=f"{allowed} GiB allowed; "))) == [expected]


@pytest.mark.parametrize(("capacity", "expected"), [(4264, "memory-cap"), (4262, "device-full")])
def test_a_snapshot_with_room_for_the_request_and_the_drivers_slack(capacity, expected):
    job = Job(capacity, "per_process_memory_fraction:0.95")
    job.at(7).new(4000)
    job.at(8).new(200)
    assert names(explain_job(job)) == [expected]


@pytest.mark.parametrize(
    ("last", "expected"), [(100, []), (102, ["memory-cap"]), (600, ["memory-cap"]), (602, ["device-full"])]
)
def test_fit(last, expected):
    assert names(predict([400, last], fraction=0.5)) == expected
