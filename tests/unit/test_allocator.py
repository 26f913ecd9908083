"""The allocator model: each rule on sizes worked out from PyTorch's source, and invariants on random work."""

import io
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from traces import MIB, Job

from oomwise import OomwiseError
from oomwise.allocator.history import History
from oomwise.allocator.replay import Replayer
from oomwise.allocator.settings import parse_settings
from oomwise.allocator.workload import Workload
from oomwise.evidence.snapshots import read_snapshot
from oomwise.evidence.sources import as_source

CONFS = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:32",
    "roundup_power2_divisions:4",
    "expandable_segments:True,roundup_power2_divisions:[4:2,16:8,>:0]",
    "large_segment_size_mb:32,max_split_size_mb:40,max_non_split_rounding_mb:64",
    "garbage_collection_threshold:0.5,per_process_memory_fraction:0.9",
]


def reserved_mib(job):
    return job.allocator.driver.reserved / MIB


@pytest.mark.parametrize(
    ("requested", "block", "segment"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_a_request_is_rounded_and_split_as_in_pytorch(requested, block, segment):
    allocator = Job().allocator

    assert (allocator.allocate(requested).size, allocator.driver.reserved) == (block, segment)


@pytest.mark.parametrize(
    ("value", "requested", "block"),
    [
        ("4", 1200, 1536),
        ("4", 4100, 5120),
        ("4", 4 * MIB, 4 * MIB),
        ("[256:2,1024:8,>:4]", 5 * MIB, 6 * MIB),
        ("[256:2,1024:8,>:4]", 513 * MIB, 513 * MIB),
        ("[256:2,1024:8,>:4]", 1025 * MIB, 1152 * MIB),
        ("[256:2,1024:8,>:4]", 2049 * MIB, 2560 * MIB),
    ],
)
def test_divisions_round_by_bucket(value, requested, block):
    assert parse_settings(f"roundup_power2_divisions:{value}").block_bytes(requested) == block


def test_the_smallest_block_that_fits_is_reused_but_never_across_streams_or_pools():
    job = Job()
    large, medium = job.new(100), job.new(40)
    medium_address = medium.address
    job.free(large, medium)

    assert (job.new(30).address, reserved_mib(job)) == (medium_address, 140)
    job.new(30, stream=7), job.new(30, owner=(0, 1)), job.new(0.5)
    assert reserved_mib(job) == 140 + 30 + 30 + 2


def test_a_retry_waits_for_other_streams_and_releases_only_whole_segments():
    job = Job(100)
    job.free(job.new(40))
    job.new(2)
    job.allocator.free_later(job.new(50))

    assert job.new(60) is not None
    assert (reserved_mib(job), job.allocator.retries) == (100, 1)
    assert job.new(39) is None


def test_max_split_keeps_large_segments_whole_and_releases_just_enough():
    job = Job(400, "max_split_size_mb:64")
    job.free(job.new(100), job.new(200))

    job.new(30)
    assert reserved_mib(job) == 330
    assert job.new(90).size == 100 * MIB
    job.new(150)
    assert (reserved_mib(job), job.allocator.retries) == (280, 0)


@pytest.mark.parametrize(("fraction", "reserved", "fits"), [(1, 550, True), (0.6, 300, False)])
def test_a_fraction_caps_reserved_bytes_and_turns_garbage_collection_on(fraction, reserved, fits):
    job = Job(1000, f"garbage_collection_threshold:0.2,per_process_memory_fraction:{fraction}")
    job.free(job.new(250))

    job.new(300)

    assert reserved_mib(job) == reserved
    assert (job.new(400) is not None) == fits


def test_garbage_collection_takes_the_older_blocks_first():
    job = Job(1000, "garbage_collection_threshold:0.3,per_process_memory_fraction:0.5")
    old, young = job.new(60), job.new(100)
    job.free(old)
    job.new(2, stream=1)
    job.free(young)

    job.new(150)

    assert sorted(segment["total_size"] / MIB for segment in job.snapshot()["segments"]) == [20, 100, 150]


def test_expandable_segments_map_pages_and_fill_holes():
    job = Job(200, "expandable_segments:True")
    first, middle, _ = job.new(30), job.new(90), job.new(10)
    assert reserved_mib(job) == 140

    job.free(middle)
    job.allocator.empty_cache()
    assert [segment["total_size"] / MIB for segment in job.snapshot()["segments"]] == [40, 20]
    assert (job.new(45).address - first.address, reserved_mib(job)) == (30 * MIB, 100)


@pytest.mark.parametrize(
    "conf",
    [
        *CONFS[1:6],
        " max_split_size_mb : 20 , pinned_use_background_threads:False,",
        "max_split_size_mb:19",
        "large_segment_size_mb:10",
        "expandable_segments:true",
        "garbage_collection_threshold:1.0",
        "garbage_collection_threshold:0",
        "roundup_power2_divisions:3",
        "roundup_power2_divisions:[3:4]",
        "roundup_power2_divisions:[4:4",
        "max_split_size_mb",
    ],
)
@pytest.mark.needs(torch="2.13")
def test_settings_are_accepted_and_refused_as_pytorch_does(conf):
    def is_accepted(parse):
        try:
            parse(conf)
        except (OomwiseError, ValueError, RuntimeError):
            return False
        return True

    try:
        assert is_accepted(parse_settings) == is_accepted(torch._C._accelerator_setAllocatorSettings)
    finally:
        torch._C._accelerator_setAllocatorSettings("large_segment_size_mb:20,expandable_segments:False")


@given(st.lists(st.sampled_from([*CONFS, "max_split_size_mb:", "[", "]", ",", ":", ">", "8", "nan", "é", "\n"])))
def test_any_settings_text_is_refused_in_one_line_or_round_trips(parts):
    try:
        settings = parse_settings(",".join(parts))
    except OomwiseError as error:
        assert "\n" not in str(error)
    else:
        assert parse_settings(str(settings)) == settings


SIZES = st.one_of(st.integers(1, 2 * MIB), st.integers(MIB, 80 * MIB), st.integers(1, 40).map(lambda mib: mib * MIB))
MOVES = st.one_of(
    st.tuples(st.just("new"), SIZES, st.sampled_from([0, 0, 0, 9])),
    st.tuples(st.just("new"), SIZES, st.just(0)),
    st.tuples(st.sampled_from(["free"] * 6 + ["later", "complete", "empty"]), st.integers(0, 99), st.just(0)),
)
WORK = st.lists(MOVES, min_size=20, max_size=90)


def perform(job, work, check=lambda live: None):
    allocator, live = job.allocator, []
    for line, (move, number, stream) in enumerate(work):
        job.at(line)
        if move == "new":
            live += filter(None, [allocator.allocate(number, stream)])
        elif move == "empty":
            allocator.empty_cache()
        elif move == "complete" and allocator.pending:
            allocator.complete_free(next(iter(allocator.pending)))
        elif live and move != "complete":
            (allocator.free if move == "free" else allocator.free_later)(live.pop(number % len(live)))
        check(live)
    return live


@given(st.sampled_from(CONFS), WORK)
def test_blocks_tile_their_segments_and_every_byte_comes_back(conf, work):
    job = Job(400, conf)
    allocator = job.allocator

    def check(live):
        segments = job.snapshot()["segments"]
        assert allocator.allocated == sum(block.size for block in live) <= allocator.driver.reserved
        assert allocator.driver.reserved == sum(segment["total_size"] for segment in segments)
        assert allocator.driver.reserved <= (allocator.allowed or 400 * MIB)
        for one, following in itertools.pairwise(segments):
            assert one["address"] + one["total_size"] <= following["address"]
        for one, following in (pair for segment in segments for pair in itertools.pairwise(segment["blocks"])):
            assert one["address"] + one["size"] == following["address"]
            assert {one["state"], following["state"]} != {"inactive"}

    job.free(*perform(job, work, check))
    allocator.empty_cache()

    assert (allocator.allocated, allocator.driver.reserved) == (0, 0)
    assert not any(pool.holes for pool in allocator.pools.values())


def test_a_free_that_never_completes_stays_pending():
    job = Job()
    job.allocator.free_later(job.new(4))

    history = history_of(job)

    assert (history.allocated[-1], Replayer(Workload(history)).as_recorded.final_allocated) == (0, 0)


def test_a_late_free_that_a_retry_waited_for_does_not_complete_a_later_use_of_its_block():
    job = Job(200)
    job.free(job.new(60))
    first, _ = job.new(30), job.new(30)  # the second keeps the segment
    job.allocator.free_later(first)
    job.new(0.1)
    job.free(job.new(50))
    job.new(52)  # in 120 MiB this is a retry, after which the block of `first` is free
    job.allocator.free_later(job.new(30))
    job.allocator.complete_free(first)
    job.new(30)

    assert not Replayer(Workload(history_of(job))).replay(parse_settings(""), 120 * MIB).fits


def history_of(job):
    snapshot = read_snapshot(as_source(io.BytesIO(pickle.dumps(job.snapshot())), "snapshot"))
    return History(snapshot.devices[0], snapshot.settings)


@given(st.sampled_from(CONFS), WORK, st.sampled_from([None, 300]), st.booleans())
def test_a_whole_trace_gives_back_its_peaks_and_replays_exactly(conf, work, capacity_mib, counts_down):
    # An expandable range ends at 9/8 of the device, whose size no snapshot records.
    job = Job(None if "expandable" in conf else capacity_mib, conf, counts_down=counts_down)
    perform(job, [("new", 1, 0), *work])
    truth = job.allocator.peak_allocated, job.allocator.driver.peak_reserved

    history = history_of(job)
    outcome = Replayer(Workload(history)).as_recorded

    assert (max(history.allocated), max(history.reserved)) == truth
    assert (outcome.peak_allocated, outcome.peak_reserved, outcome.departed_at) == (*truth, None)
    assert outcome.final_reserved == job.allocator.driver.reserved


@given(st.sampled_from(CONFS), WORK, st.integers(1, 60), st.sampled_from(CONFS[:4]), st.integers(1, 400))
def test_a_trace_that_starts_warm_never_fits_in_less_than_it_asked_for(conf, work, most_events, other, capacity_mib):
    job = Job(400, conf, most_events)
    perform(job, [("new", 1, 0), *work])
    history = history_of(job)
    positions = range(len(history.events) + 1)
    needed = max(sum(allocation.requested for allocation in history.live_before(index)) for index in positions)

    outcome = Replayer(Workload(history)).replay(parse_settings(other), capacity_mib * MIB)

    assert (history.allocated[-1], history.reserved[-1]) == (job.allocator.allocated, job.allocator.driver.reserved)
    assert not outcome.fits or needed <= outcome.peak_allocated <= outcome.peak_reserved <= capacity_mib * MIB
