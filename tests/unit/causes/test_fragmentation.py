import io
import pickle

import pytest
from cause_evidence import Run, code, explain_job, found, mib, names, noted, predict
from log_samples import SPLIT_ADVICE, explain, message, old_message, traceback
from traces import Job, fragmented

from oomwise.diagnose.verdicts.replay import replay_snapshot
from oomwise.diagnose.verdicts.snapshot import explain_snapshot
from oomwise.evidence.records import Device, Failure
from oomwise.evidence.snapshots import read_snapshot
from oomwise.evidence.sources import as_source

EXPANDABLE = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
NO_SPLITTING = "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128"
FRAGMENTED = message(live=14, spare=8)
FULL = ("device-full", None, None)


@pytest.mark.parametrize(
    ("device", "request_mib", "unused", "expected"),
    [
        ("cuda:0", 200, 1000, ("fragmentation", 1000, None)),
        ("cuda:0", 200, 999, FULL),
        ("cuda:0", 2000, 2000, ("fragmentation", 2000, None)),
        ("cuda:0", 2001, 2000, FULL),
        ("mps", 200, 2000, FULL),
    ],
)
def test_a_recorded_failure_with_enough_reserved(device, request_mib, unused, expected):
    assert found(Run(device).fails(request_mib, live=9900 - unused, unused=unused).explain()) == [expected]


def test_it_follows_the_waste_that_explains_the_death():
    assert names(Run().grow(1000).fails(live=8000, unused=1900).explain()) == ["leak", "fragmentation"]


@pytest.mark.parametrize(
    ("request_gib", "spare", "expected"),
    [(2, 4, "fragmentation"), (2, 3.99, "device-full"), (6, 6, "fragmentation"), (6.01, 6, "device-full")],
)
def test_a_log(request_gib, spare, expected):
    assert names(explain(message(request_gib, capacity=40, live=38 - spare, spare=spare))) == [expected]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        pytest.param(FRAGMENTED, EXPANDABLE, id="recent"),
        pytest.param(old_message(advice=SPLIT_ADVICE), NO_SPLITTING, id="before 2.1"),
        pytest.param("torch 1.10.0\n" + old_message(), NO_SPLITTING, id="1.10"),
        pytest.param("torch 1.9.0\n" + old_message(), "", id="1.9"),
        pytest.param("expandable_segments not supported on this platform\n" + FRAGMENTED, NO_SPLITTING, id="lacking"),
        pytest.param(
            traceback("C:\\run\\fit.py:9 f f()") + FRAGMENTED, NO_SPLITTING.replace("export", "set"), id="Windows"
        ),
        pytest.param(f"{EXPANDABLE}\n{FRAGMENTED}", "oomwise run --trace train.py", id="already on"),
        pytest.param(
            message(live=14, spare=8, kind="HIP", variable="HIP_"), EXPANDABLE.replace("CUDA", "HIP"), id="ROCm"
        ),
        pytest.param(message(live=14, spare=8, kind="XPU"), EXPANDABLE.replace("CUDA_", ""), id="XPU"),
    ],
)
def test_the_fix_suits_the_platform_and_the_version(log, expected):
    (finding,) = explain(log).findings
    assert (finding.cause, code(finding)) == ("fragmentation", expected)


@pytest.mark.parametrize(("last", "expected"), [(288, []), (290, [("fragmentation", 864, None)])])
def test_a_snapshot_whose_request_fits_no_gap(last, expected):
    report = explain_job(fragmented(last_mib=last))
    assert found(report) == expected
    assert all(one.location.endswith("train.py:22") and code(one).startswith("export ") for one in report.findings)


def test_what_graphs_keep_is_not_fragmentation():
    run, job = Run().fails(200, live=4900, unused=5000), Job(10_000)
    run.process.last(Failure).graph_pools = mib(4500)
    job.free(job.new(4500, owner=(0, 1)))
    job.new(5400), job.new(200)

    for report in (run.explain(), explain_job(job)):
        assert names(report) == ["device-full"] and "CUDA graphs keep another 4.4 GiB" in report.findings[0].summary


@pytest.mark.parametrize("is_windows", [False, True])
def test_a_recording_from_a_build_without_expandable_segments(is_windows):
    run = Run().fails(200, live=7900, unused=2000)
    run.process.last(Device).can_expand, run.process.last(Device).is_windows = False, is_windows

    assert code(run.explain().findings[0]) == NO_SPLITTING.replace("export", "set" if is_windows else "export")


@pytest.mark.parametrize(
    ("file", "conf", "start", "can_expand"),
    [
        ("/work/train.py", "", "export", True),
        ("C:\\work\\train.py", "", "set", False),
        ("/work/train.py", "expandable_segments:True", "export", False),
    ],
)
def test_a_snapshot_from_a_build_without_expandable_segments(file, conf, start, can_expand):
    snapshot = fragmented().snapshot()
    snapshot["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"] = conf
    for event in snapshot["device_traces"][0]:
        event["frames"][1]["filename"] = file
    loaded = read_snapshot(as_source(io.BytesIO(pickle.dumps(snapshot)), "dump"))

    tried = [one["settings"] for one in replay_snapshot(loaded, None, None).devices["0"]["alternatives"]]

    assert ("expandable_segments:True" in tried) == can_expand
    assert code(explain_snapshot(loaded).findings[0]).startswith(f"{start} PYTORCH_CUDA_ALLOC_CONF=")


def stranding(gap, full, capacity=None):
    """A block of 12 MiB keeps a segment with that gap, beside a full segment."""
    job = Job(capacity)
    job.at(20).new(full)
    job.free(job.at(21).new(12 + gap))
    job.at(22).new(12)
    return job


@pytest.mark.parametrize(("gap", "is_found"), [(100, True), (96, False)])
def test_a_snapshot_in_which_a_request_fits_only_on_a_second_try(gap, is_found):
    job = stranding(gap, 500 - gap, capacity=1000)
    job.free(job.at(23).new(200))
    job.at(24).new(488)
    report = explain_job(job)
    assert found(report) == [("fragmentation", gap, None)] * is_found
    assert noted(report, "close to its limit") != is_found


@pytest.mark.parametrize(
    ("gap", "full", "is_noted"), [(64, 20, True), (62, 20, False), (100, 888, True), (100, 890, False)]
)
def test_gaps_at_the_dump_are_a_note(gap, full, is_noted):
    report = explain_job(stranding(gap, full))
    assert (names(report), noted(report, "small tensors keep")) == ([], is_noted)


@pytest.mark.parametrize(("last", "expected"), [(588, []), (980, ["fragmentation"]), (990, ["device-full"])])
def test_fit(last, expected):
    report = predict([600, 12, last], events=[1, -1, 2, 3])
    assert names(report) == expected
    assert all((code(one) == EXPANDABLE) == (one.cause == "fragmentation") for one in report.findings)


@pytest.mark.parametrize(
    ("weights", "steps", "cause"), [(1800, 0, "fragmentation"), (1801, 0, "device-full"), (1801, 2, "fragmentation")]
)
def test_a_first_forward_pass_must_leave_room_for_the_gradients(weights, steps, cause):
    (finding,) = Run().model(weights).train(steps).fails(live=8000, unused=1900).explain().findings
    assert finding.cause == cause and ("Halve the batch" in finding.fix) == (not steps)
