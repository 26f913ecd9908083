import pytest
from cause_evidence import Run, code, found, mib, names
from log_samples import explain, message, process

from oomwise.evidence.records import Device, Failure, GpuUse, Sample

FULL = ("device-full", None, None)


@pytest.mark.parametrize(
    ("others", "pids", "free", "expected"),
    [
        (2500, [7], 100, ("other-process", 2500, None)),
        (2499, [7], 100, FULL),
        (2500, [], 100, ("other-process", 2500, None)),
        (2500, [7], 4999, ("other-process", 2500, None)),
        (2500, [7], 5000, ("undetermined", None, None)),
    ],
)
def test_a_recording_in_which_the_driver_lists_the_job(others, pids, free, expected):
    used = 10_000 - free
    run = Run().sample(100, gpus=[GpuUse("GPU-a", mib(10_000), mib(used), mib(used - others), pids)])
    assert found(run.fails(live=used - others - 100, free=free).explain()) == [expected]


def reading(time, used, by_job, capacity=10_000, pids=()):
    return Sample(time, mib(100), gpus=[GpuUse("GPU-a", mib(capacity), mib(used), mib(by_job), list(pids))])


@pytest.mark.parametrize(
    ("readings", "live", "expected"),
    [
        pytest.param([reading(9, 9900, 9900)], 5000, FULL, id="the job's own buffers outside PyTorch"),
        pytest.param([reading(9, 9900, 3000)], 9000, FULL, id="a neighbour that had left"),
        pytest.param([reading(9, 10_500, 7600, 10_600)], 5000, FULL, id="the driver's own reserve"),
        pytest.param([reading(9, 9900, 9900), reading(60, 9900, 900)], 5000, FULL, id="one that came afterwards"),
        pytest.param([reading(9, 9900, 6900), reading(10, 3000, None)], 5000, ("other-process", 3000, None)),
    ],
)
def test_the_drivers_reading_is_checked_against_the_failure(readings, live, expected):
    run = Run().fails(live=live)
    run.process.last(Failure).time = 10
    for one in readings:
        run.launch.add(one)
    assert found(run.explain()) == [expected]


@pytest.mark.parametrize(
    ("by_job", "pids", "confidence", "words"),
    [(5000, [7, 9], "measured", "7, 9"), (5000, [], "measured", "outside this container"), (None, [], "likely", "who")],
)
def test_the_evidence_says_who_they_are_if_the_driver_does(by_job, pids, confidence, words):
    run = Run().fails(live=4800)
    run.launch.add(reading(9, 9900, by_job, pids=pids))
    (finding,) = run.explain().findings
    assert (finding.cause, finding.confidence) == ("other-process", confidence) and words in finding.evidence[0]


def test_the_host_is_not_another_process_on_an_integrated_gpu():
    run = Run().fails(live=4800)
    run.process.last(Device).is_integrated = True
    assert found(run.explain()) == [FULL]


@pytest.mark.parametrize(("live", "expected"), [(6276, ("other-process", 2500, None)), (6277, FULL)])
def test_without_the_drivers_list_a_gib_is_left_for_the_jobs_own_context(live, expected):
    assert found(Run().fails(live=live).explain()) == [expected]


@pytest.mark.parametrize(("size", "expected"), [(100, ["leak", "other-process"]), (99, ["other-process", "leak"])])
def test_it_is_reported_beside_the_jobs_own_waste(size, expected):
    assert names(Run(floor=800).grow(size).fails(live=1000).explain()) == expected


@pytest.mark.parametrize(
    ("others", "is_listed", "expected"),
    [
        (6, True, ("other-process", "measured")),
        (5.99, True, ("device-full", "measured")),
        (6, False, ("other-process", "likely")),
        (5.99, False, ("device-full", "measured")),
    ],
)
def test_a_log(others, is_listed, expected):
    clauses = process(others, pid=7) * is_listed + process(23 - others)
    (finding,) = explain(message(live=22 - others, clauses=clauses)).findings
    assert (finding.cause, finding.confidence) == expected


@pytest.mark.parametrize(
    ("kind", "tool"), [("CUDA", "nvidia-smi"), ("HIP", "rocm-smi --showpids"), ("XPU", "xpu-smi ps")]
)
def test_the_fix_names_the_vendors_tool(kind, tool):
    assert code(explain(message(live=4, kind=kind)).findings[0]) == tool
