import pytest
from cause_evidence import Run, code, found, mib, names
from log_samples import explain, message, process

from oomwise.evidence.records import GpuUse

FULL = ("device-full", None, None)


@pytest.mark.parametrize(
    ("others", "pids", "free", "expected"),
    [
        (2500, [7], 100, ("other-process", 2500, None)),
        (2499, [7], 100, FULL),
        (2500, [], 100, FULL),
        (2500, [7], 4999, ("other-process", 2500, None)),
        (2500, [7], 5000, ("undetermined", None, None)),
    ],
)
def test_a_recording_in_which_the_driver_lists_them(others, pids, free, expected):
    used = 10_000 - free
    run = Run().sample(100, gpus=[GpuUse("GPU-a", mib(10_000), mib(used), mib(used - others), pids)])
    assert found(run.fails(live=used - others - 100, free=free).explain()) == [expected]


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
