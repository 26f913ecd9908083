"""The device readers. Stand-in counters test the logic anywhere, and tests/cuda/ runs it on PyTorch's own."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from harness import MIB, records_in, with_prelude
from traces import dump, fragmented

from oomwise.evidence import records
from oomwise.evidence.records import Device, Level
from oomwise.evidence.writer import RecordWriter
from oomwise.probe.accelerators import CachingAllocator, Mps

# Gives torch.cuda two devices whose counters the script sets, before the probe first looks.
STAND_IN = """
import types
from oomwise.probe import events, hooks
GIB = 2**30
levels = {0: [GIB, GIB], 1: [GIB // 2, GIB]}
def stats(index):
    gauges = ({"all": {"current": level, "peak": level}} for level in levels[index])
    return dict(zip(("allocated_bytes", "reserved_bytes"), gauges))
backend = types.SimpleNamespace(
    is_initialized=lambda: True,
    device_count=lambda: 2,
    memory_stats_as_nested_dict=stats,
    get_device_properties=lambda index: types.SimpleNamespace(total_memory=16 * GIB),
    memory=types.SimpleNamespace(_snapshot=lambda: {"segments": [], "device_traces": [[], []]}),
)
hooks.accelerators.built_backends = lambda: {"cuda": backend}
events.state.probes[0].tracker = None
def fail(allocated, reserved, requested, allowed, free):
    levels[1], sizes = [int(allocated * GIB), int(reserved * GIB)], [int(n * GIB) for n in (requested, allowed, free)]
    hooks._device_exhausted(1, *sizes)
    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU 1 has a total")
for step in range(3):
    train_step()
"""


class Counters:
    def __init__(self):
        self.started = False
        self.devices = [[0, 0], [0, 0]]

    def is_initialized(self):
        return self.started

    def device_count(self):
        assert self.started
        return len(self.devices)

    def memory_stats_as_nested_dict(self, index):
        current, peak = self.devices[index]
        return {
            "allocated_bytes": {"all": {"current": current, "peak": peak}},
            "reserved_bytes": {"all": {"current": 2 * peak, "peak": 2 * peak}},
        }

    def get_device_properties(self, index):
        return SimpleNamespace(total_memory=1000, uuid=f"id{index}")


def test_a_caching_allocator_is_read_only_once_started_and_only_where_used():
    counters, announced = Counters(), []
    reader = CachingAllocator("xpu", counters, announced.append)
    assert list(reader.read(rescan=True)) == []

    counters.started, counters.devices[1] = True, [10, 50]

    assert list(reader.read(rescan=False)) == [("xpu:1", Level(10, 100), Level(50, 100))]
    assert announced == [Device("xpu:1", "xpu", 1000, "id1")]


def test_an_old_record_is_not_this_steps_peak_and_a_reset_by_the_job_is_followed():
    counters = Counters()
    counters.started = True
    reader = CachingAllocator("cuda", counters, lambda _: None)
    peaks = []
    for counters.devices[0] in ([10, 50], [20, 50], [10, 30], [10, 70]):
        peaks += [peak.allocated for _, _, peak in reader.read(rescan=False)]

    assert peaks == [50, 20, 30, 70]


@pytest.mark.parametrize(
    ("benchmark", "peak", "expected"),
    [(True, 900, Level(10, 60)), (True, 60, Level(60, 60)), (False, 900, Level(900, 910))],
)
def test_a_peak_that_cudnns_benchmark_made_and_gave_back_is_left_out(monkeypatch, benchmark, peak, expected):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    counters = Counters()
    counters.started = True
    stats = {
        "allocated_bytes": {"all": {"current": 10, "peak": peak}},
        "reserved_bytes": {"all": {"current": 60, "peak": 910}},
    }
    counters.memory_stats_as_nested_dict = lambda index: {} if index else stats

    assert list(CachingAllocator("cuda", counters, lambda _: None).read(True)) == [("cuda:0", Level(10, 60), expected)]


def test_rocm_and_mps_go_by_their_own_names(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    counters, announced = Counters(), []
    counters.started, counters.devices[0] = True, [1, 1]
    apple = SimpleNamespace(current_allocated_memory=lambda: 3, driver_allocated_memory=lambda: 5)

    list(CachingAllocator("cuda", counters, announced.append).read(rescan=True))
    (reading,) = Mps(apple, announced.append).read(rescan=False)

    assert [device.backend for device in announced] == ["hip", "mps"]
    assert reading == ("mps:0", Level(3, 5), Level(3, 5))


@pytest.mark.parametrize(
    ("figures_gib", "cause"),
    [
        ("14.5, 15, 2, 16, 0.5", "device-full"),
        ("9, 15, 2, 16, 0.5", "fragmentation"),
        ("4, 4, 2, 16, 0.5", "other-process"),
        ("7, 7, 2, 8, 8.5", "memory-cap"),
        ("1, 1, 40, 16, 14.5", "oversized-request"),
    ],
)
@pytest.mark.variant
def test_a_device_oom_keeps_its_figures_and_snapshot(project, figures_gib, cause):
    result = project.run(with_prelude(f"{STAND_IN}fail({figures_gib})"), expect=1)

    assert (result.causes, result.finding["where"], result.report["out_of_memory"]) == ([cause], "cuda", True)
    assert result.report["figures"]["capacity"] == 16 * 1024 * MIB
    assert set(result.report["devices"]) == {"cpu", "0", "1"}
    (failure,) = result.records("failure")
    assert "segments" in pickle.loads((result.folder / failure["snapshot"]).read_bytes())
    assert result.records("census")[-1]["trigger"] == "failure"


REFUSALS_IN_A_MODEL = """
import functools
class Refused(nn.Linear):
    def forward(self, size, error=None):
        figures = size, 16 * GIB, GIB // 2
        hooks._device_exhausted(1, *figures); torch._check(not error, lambda: error)
def survive(action, *arguments):
    try:
        action(*arguments)
    except RuntimeError:
        pass
layer, levels[1] = Refused(1, 1), [15 * GIB, 15 * GIB]
layer(GIB)
survive(layer, GIB, "mat1 and mat2 shapes cannot be multiplied")
for size in (2**50, 2**51):
    survive(lambda: nn.ConstantPad1d((0, size), 0)(torch.ones(1, dtype=torch.uint8)))
backend.memory._snapshot = functools.partial(divmod, 1, 0)
layer(2 * GIB, "GET was unable to find an engine to execute this computation")
"""


def test_a_refusal_in_a_model_counts_only_if_an_error_comes_of_it_and_needs_no_snapshot(project):
    project.write(with_prelude(STAND_IN + REFUSALS_IN_A_MODEL))

    done = project.oomwise("run", "--out", "run", "train.py")

    failures, report = records_in(project.folder / "run", "failure"), project.explain("run")
    assert [failure["requested"] for failure in failures] == [2**50 + 1, 2**51 + 1, 2**31], done.stderr
    assert (report["out_of_memory"], report["findings"][0]["cause"]) == (True, "device-full")


def test_fragmentation_in_a_recording_quotes_the_replay_of_its_snapshot(project):
    snapshot = fragmented().snapshot()
    segments = [segment | {"device": 1} for segment in snapshot["segments"]]
    dump(project.folder, {"segments": segments, "device_traces": [[], *snapshot["device_traces"]]})
    serve = "import pickle; backend.memory._snapshot = lambda: pickle.loads(open('snapshot.pickle', 'rb').read())"

    finding = project.run(with_prelude(f"{STAND_IN}{serve}\nfail(9, 15, 2, 16, 0.5)"), expect=1).finding

    assert "train.py:22 (36 MiB in all)" in " ".join(finding["evidence"])
    assert finding["evidence"][-1].startswith(f"Replayed with {finding['fix'].partition('=')[2]}, ")


@pytest.mark.parametrize(("other_card", "cause"), [("a", "ranks-on-one-gpu"), ("b", "other-process")])
def test_ranks_that_share_a_card_are_told_from_strangers(project, other_card, cause):
    gib, levels = 2**30, {"cuda:0": Level(7 * 2**30, 7 * 2**30)}
    for rank, card in enumerate(("a", other_card)):
        writer = RecordWriter(str(project.folder), "launch", "process")
        writer.write(records.Process(records.FORMAT, "launch", 0.0, "node", rank + 1, "2.13.0", rank))
        writer.write(Device("cuda:0", "cuda", 16 * gib, card))
        if rank == 0:
            writer.write(records.Failure(0, "cuda:0", requested=gib, free=1, allocated=7 * gib, reserved=7 * gib))
        writer.write(records.ProcessExit(0, levels, levels, None if rank else "OutOfMemoryError", rank == 0))
        writer.close()

    finding = project.explain(".")["findings"][0]

    assert (finding["cause"], finding["rank"]) == (cause, 0)
