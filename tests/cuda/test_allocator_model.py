"""The allocator model, `explain` and `replay`, against PyTorch's own caching allocator."""

import importlib.metadata
import json
import sys

import pytest
from harness import MIB
from packaging.version import Version

from oomwise.allocator.driver import Driver
from oomwise.allocator.model import Allocator
from oomwise.allocator.settings import VARIABLE, parse_settings
from oomwise.diagnose.verdicts.replay import replay_snapshot
from oomwise.diagnose.verdicts.snapshot import explain_snapshot
from oomwise.evidence.snapshots import read_snapshot
from oomwise.evidence.sources import open_source

# Before this, equal blocks go by the driver's addresses, and the settings in RECENT are missing.
IS_RECENT = Version(importlib.metadata.version("torch")) >= Version("2.13")
STRICT = "throw_on_cudamalloc_oom:True"
RECENT = ["large_segment_size_mb:32", "large_segment_size_mb:12,expandable_segments:True", STRICT]
SETTINGS = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:32",
    "max_split_size_mb:24,max_non_split_rounding_mb:64",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[4:2,16:8,>:0]",
    "garbage_collection_threshold:0.6",
    "garbage_collection_threshold:0.3,max_split_size_mb:40",
    "expandable_segments:True,garbage_collection_threshold:0.5,roundup_power2_divisions:16",
    "expandable_segments:True,max_split_size_mb:40",
    *(RECENT if IS_RECENT else []),
]
CAP_BYTES = 600 * MIB

# Each case has a process of its own, forked before CUDA starts. It logs each move, with the allocator's figures.
RANDOM_WORK = """
import json, multiprocessing, random, sys, torch
torch._inductor = None  # a dump would otherwise spend seconds on importing it, in each process

def figures():
    stats = torch.cuda.memory_stats_as_nested_dict()
    counts = [stats[name] for name in ("num_device_alloc", "num_device_free", "num_alloc_retries")]
    return [stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"], *counts]

def work(name, conf, seed, streams=1, is_shared=False):
    torch._C._accelerator_setAllocatorSettings(conf)
    torch.cuda.memory._record_memory_history(stacks="python")
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(streams - 1))]
    rolls, live, late, log = random.Random(seed), [], {}, []
    for number in range(1200):
        stream, size, is_freeing = rolls.choice(streams), int(2 ** rolls.triangular(8, 27, 26)), rolls.randrange(90)
        if number % 400 == 399:
            torch.cuda.empty_cache()
            log.append(["empty", figures()])
        elif len(live) > is_freeing:
            born, own, tensor = live.pop(size % len(live))
            if is_late := is_shared and own != stream and tensor is not None:
                tensor.record_stream(stream)
                late[born] = stream.record_event()
            del tensor
            log.append(["free_later" if is_late else "free", figures(), born])
        else:
            torch.cuda._sleep(1)
            done = [born for born in list(late) if late[born].query() and late.pop(born)]
            try:
                with torch.cuda.stream(stream):
                    live.append((number, stream, torch.empty(size, dtype=torch.uint8, device="cuda")))
                address = live[-1][2].data_ptr()
            except torch.OutOfMemoryError:
                live.append((number, stream, address := None))
            log.append(["allocate", figures(), size, stream.cuda_stream, address, done])
    torch.cuda.memory._dump_snapshot(f"{name}.pickle")
    peaks = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]
    with open(f"{name}.json", "w") as file:
        json.dump({"log": log, "peaks": peaks}, file)

for name, case in enumerate(json.loads(sys.argv[1])):
    child = multiprocessing.get_context("fork").Process(target=work, args=[name], kwargs=case)
    child.start()
    child.join()
    assert child.exitcode == 0, case
"""


def snapshot_at(path):
    with open_source(path) as source:
        return read_snapshot(source)


def run_cases(project, cases):
    """Returns each case's log, its two peaks and its snapshot."""
    done = project.call([sys.executable, project.write(RANDOM_WORK), json.dumps(cases)])
    assert done.returncode == 0, done.stderr[-3000:]
    paths = [project.folder / f"{name}.json" for name in range(len(cases))]
    return [(*json.loads(path.read_text()).values(), snapshot_at(path.with_suffix(".pickle"))) for path in paths]


def first_difference(log, conf, card_bytes):
    """Makes the logged moves on the model, which is told only when other streams were done with a block."""
    model, blocks, freed_as = Allocator(parse_settings(conf), Driver(card_bytes)), {}, {}
    for number, (move, real, *details) in enumerate(log):
        if move == "allocate":
            size, stream, address, done = details
            for block in [block for block in model.pending if freed_as[block] in done]:
                model.complete_free(block)
            blocks[number] = model.allocate(size, stream, recorded_address=None if IS_RECENT else address)
        elif move == "empty":
            model.empty_cache()
        elif block := blocks[details[0]]:
            freed_as[block] = details[0]
            getattr(model, move)(block)
        driver = model.driver
        if real != (own := [model.allocated, driver.reserved, driver.reservations, driver.releases, model.retries]):
            return f"move {number}, {move} {details}: {own}, not {real}"
    return None


def differences(project, confs, **work):
    """Compares the model at each move, and then what `explain` and `replay` make of each case's snapshot."""
    cases, found = [{"conf": conf, "seed": seed, **work} for seed, conf in enumerate(confs)], []
    for conf, (log, peaks, snapshot) in zip(confs, run_cases(project, cases), strict=True):
        has_failed = any(move == "allocate" and details[2] is None for move, _, *details in log)
        assert has_failed, conf
        if difference := first_difference(log, conf, project.card_bytes):
            found.append(f"{conf}: {difference}")
        if conf == STRICT:  # its refusals leave no event
            continue
        for report in (explain_snapshot(snapshot), replay_snapshot(snapshot, None, None)):
            own = [report.devices["0"]["peak_allocated"], report.devices["0"]["peak_reserved"]]
            if any("ends with the device" in note for note in report.notes):
                continue
            doubts = [note for note in report.notes if "departs" in note or "left out" in note]
            if own != peaks or doubts or not report.out_of_memory:
                found.append(f"{conf}: {type(report).__name__} {own}, not {peaks}, {report.out_of_memory} {doubts}")
    return "\n".join(found)


def capped(project):
    return [f"per_process_memory_fraction:{CAP_BYTES / project.card_bytes:.9f},{conf}".rstrip(",") for conf in SETTINGS]


@pytest.mark.gpu
def test_the_model_follows_the_allocator_under_a_fraction(project):
    assert differences(project, capped(project)) == ""


@pytest.mark.gpu(memory_bytes=CAP_BYTES)
def test_the_model_follows_the_allocator_on_a_full_card(project):
    assert differences(project, SETTINGS) == ""


@pytest.mark.gpu(memory_bytes=CAP_BYTES * 5 // 4, lag_launches=12)
def test_the_model_follows_the_allocator_with_streams_that_free_late(project):
    assert differences(project, capped(project), streams=3, is_shared=True) == ""


@pytest.mark.gpu
def test_replay_foretells_both_peaks_under_each_setting(project):
    runs = run_cases(project, [{"conf": conf, "seed": 0, "streams": 2} for conf in SETTINGS])

    for conf, (_, peaks, _) in zip(SETTINGS, runs, strict=True):
        foretold = replay_snapshot(runs[0][2], None, parse_settings(conf)).devices["0"]
        own = [foretold["peak_allocated"], foretold["peak_reserved"]]
        assert own == pytest.approx(peaks, rel=0 if IS_RECENT else 0.03), conf


SIMULATED_WORK = """
import json, random, torch
torch.cuda.memory._record_memory_history(max_entries=100_000)
rolls, live = random.Random(0), []
for _ in range(2000):
    if len(live) > rolls.randrange(60):
        live.pop(rolls.randrange(len(live)))
    else:
        live.append(torch.empty(int(2 ** rolls.uniform(8, 26.5)), dtype=torch.uint8, device="cuda"))
torch.cuda.memory._dump_snapshot("snapshot.pickle")
print(json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]))
"""


@pytest.mark.variant
@pytest.mark.needs(torch="2.13")
def test_replay_foretells_both_peaks_on_the_simulated_gpu(project):
    def peaks_under(conf):
        return json.loads(project.run(SIMULATED_WORK, "--simulate-gpu=8GiB", env={VARIABLE: conf}).stdout)

    peaks = {"": peaks_under("")}
    snapshot = snapshot_at(project.folder / "snapshot.pickle")
    peaks |= {conf: peaks_under(conf) for conf in (SETTINGS[1], SETTINGS[2], SETTINGS[4])}

    for conf, real in peaks.items():
        foretold = replay_snapshot(snapshot, None, parse_settings(conf)).devices["0"]
        assert [foretold["peak_allocated"], foretold["peak_reserved"]] == pytest.approx(real, rel=0.03 if conf else 0)


# Sizes are shares of what is free, so that any card runs out.
SHARES = """
import torch
torch._inductor = None  # a dump would otherwise spend seconds on importing it
torch.cuda.memory._record_memory_history(stacks="python")
device = torch.cuda.device_count() - 1
torch.cuda.set_device(device)
free_bytes = torch.cuda.mem_get_info()[0]
def take(share):
    return torch.empty(int(share * free_bytes) >> 21 << 21, dtype=torch.uint8, device="cuda")
"""
PINNED_SEGMENTS = """
other = torch.empty(64 * 2**20, dtype=torch.uint8, device="cuda:0")
steps = [take(0.3) for _ in range(3)]
del steps
pairs = [(take(0.01), take(0.285)) for _ in range(3)]
kept = [small for small, _ in pairs]
del pairs
try:
    take(0.4)
finally:
    torch.cuda.memory._dump_snapshot("snapshot.pickle")
    print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
"""
GRAPH = """
weights, graph = take(0.3), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    take(0.55)[:8].zero_()
try:
    take(0.3)
finally:
    torch.cuda.memory._dump_snapshot("snapshot.pickle")
"""


@pytest.mark.gpu(devices=2)
def test_an_oom_on_the_second_device_is_explained_and_the_printed_setting_cures_it(project):
    command = [sys.executable, project.write(SHARES + PINNED_SEGMENTS)]
    died = project.call(command)
    explained, replayed = (
        json.loads(project.oomwise(verb, "--json", "snapshot.pickle").stdout) for verb in ("explain", "replay")
    )
    (finding,), last = explained["findings"], list(explained["devices"])[-1]

    cured = project.call(command, {VARIABLE: finding["fix"].partition("=")[2]})

    assert "OutOfMemoryError" in died.stderr and cured.returncode == 0
    assert finding["cause"] == "fragmentation" and finding["summary"].startswith(f"GPU {last}: ")
    for report in (explained, replayed):
        assert report["out_of_memory"] and report["devices"]["0"]["peak_allocated"] == 64 * MIB
        peaks = [str(report["devices"][last][f"peak_{gauge}"]) for gauge in ("allocated", "reserved")]
        assert peaks == died.stdout.split()


@pytest.mark.gpu
def test_what_a_graph_keeps_is_not_fragmentation_in_any_evidence(project):
    died = project.run(SHARES + GRAPH, expect=1)
    project.write(died.stderr[died.stderr.index("Traceback") :].partition("oomwise:")[0], "train.log")

    for report in (died.report, project.explain("snapshot.pickle"), project.explain("train.log")):
        finding = report["findings"][0]
        assert finding["cause"] == "device-full"
        assert "CUDA graphs" in " ".join([finding["summary"], *finding["evidence"]])
