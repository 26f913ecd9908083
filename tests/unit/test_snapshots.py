"""`explain` and `replay` on snapshots of the CUDA allocator."""

import collections
import copy
import gzip
import io
import json
import os
import pickle
import sys

import pytest
import torch
from cause_evidence import explain_job
from hypothesis import given
from hypothesis import strategies as st
from traces import MIB, TORCH, Job, dump, fragmented

import oomwise
from oomwise import OomwiseError
from oomwise.diagnose.verdicts.replay import replay_snapshot
from oomwise.diagnose.verdicts.snapshot import explain_snapshot
from oomwise.evidence.snapshots import read_snapshot
from oomwise.evidence.sources import as_source


def loaded(snapshot):
    data = snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot)
    return read_snapshot(as_source(io.BytesIO(data), "dump"))


def explain(snapshot):
    return explain_snapshot(loaded(snapshot))


def causes(report):
    return [finding.cause for finding in report.findings]


def trained(steps, keep=lambda job: None, **options):
    job = Job(**options)
    job.at(5).new(64)
    for _ in range(steps):
        job.step(lambda: keep(job))
    return job


def test_the_peak_is_split_by_the_users_lines_through_libraries_and_windows_paths():
    job = Job()
    library = [(f"{TORCH}/nn/modules/linear.py", 125, "forward"), ("/env/site-packages/zoo/llama.py", 77, "forward")]
    job.at(5, file="C:\\Users\\me\\train.py").new(64)
    job.free(*[job.at(9, library).new(30) for _ in range(3)])
    job.allocator.frames = [{"filename": "??", "line": 0, "name": "torch::autograd::generated::MmBackward0::apply"}]
    job.new(12)

    device = explain(job.snapshot()).devices["0"]

    assert [(line["label"], line["bytes"] / MIB, line["blocks"]) for line in device["lines"]] == [
        ("work/train.py:9 (llama.py:77 in forward)", 90, 3),
        ("me/train.py:5", 64, 1),
    ]
    assert (device["peak_allocated"], device["final_allocated"]) == (154 * MIB, 76 * MIB)
    assert explain(job.snapshot() | {"device_traces": []}).devices["0"]["lines"][1]["label"] == "backward pass"


def test_a_line_that_keeps_memory_each_step_is_a_leak_and_explains_a_full_device():
    job = trained(12, lambda job: job.at(12).new(20), capacity_mib=450)
    job.at(10).new(200)

    report = explain(job.snapshot())

    assert causes(report) == ["leak", "device-full"]
    assert (report.findings[0].location, report.findings[0].bytes) == ("/work/train.py:12", 11 * 20 * MIB)


def test_steps_are_also_told_by_annotations():
    job, ends = Job(), []
    for _ in range(6):
        job.at(12).new(4)
        ends.append(len(job.allocator.trace) - 1)
    snapshot = job.snapshot()
    for time_us, event in enumerate(snapshot["device_traces"][0]):
        event["time_us"] = time_us
    snapshot["external_annotations"] = [
        {"name": "Optimizer.step#SGD.step", "stage": "END", "time_us": at} for at in ends
    ]

    report = explain(snapshot)

    assert (causes(report), report.findings[0].confidence) == (["leak"], "possible")
    assert report.devices["0"]["allocated_after_steps"] == [4 * MIB * step for step in range(1, 7)]


@pytest.mark.parametrize("kept_steps", [0, 1, 2, 5])
@pytest.mark.parametrize("most_events", [None, 150])
def test_a_bounded_buffer_is_no_leak(kept_steps, most_events):
    kept = collections.deque()

    def keep(job):
        kept.append(job.at(12).new(40))
        if len(kept) > kept_steps:
            job.free(kept.popleft())

    assert causes(explain(trained(15, keep, most_events=most_events).snapshot())) == []


def test_fragmentation_names_the_pinning_line_and_a_setting_that_works():
    report = explain(fragmented().snapshot())

    (finding,) = report.findings
    assert (finding.cause, finding.location, finding.bytes) == ("fragmentation", "/work/train.py:22", 864 * MIB)
    assert finding.evidence[0] == (
        "3 tensors from work/train.py:22 (36 MiB in all) are still alive, "
        "so PyTorch cannot release the 864 MiB around them."
    )
    assert (report.figures["requested"], report.figures["free"]) == (400 * MIB, 100 * MIB)
    cured = fragmented(conf=finding.fix.partition("=")[2])
    assert "oom" not in {event[0] for event in cured.allocator.trace}


def test_where_no_setting_works_the_finding_says_so():
    job = Job(100)
    blocks = [job.at(7).new(0.5) for _ in range(200)]
    job.free(*(block for index, block in enumerate(blocks) if index % 4))
    job.at(9).new(30)

    (finding,) = explain(job.snapshot()).findings

    assert finding.cause == "fragmentation"
    assert finding.evidence[-1].startswith("None of the") and "ALLOC_CONF" not in finding.fix


def test_a_trace_that_starts_after_the_damage_proves_no_cure():
    (finding,) = explain(fragmented(most_events=7).snapshot()).findings

    assert finding.evidence[-1].startswith("That is no proof")


@pytest.mark.parametrize(
    ("capacity_mib", "conf", "held_mib", "requested_mib", "cause"),
    [
        (16000, "", 15000, 2000, "device-full"),
        (16000, "", 100, 2**24, "oversized-request"),
        (16000, "per_process_memory_fraction:0.25", 3900, 500, "memory-cap"),
        (500, "", 20, 600, "undetermined"),
    ],
)
def test_a_refusal_is_read_from_its_figures(capacity_mib, conf, held_mib, requested_mib, cause):
    job = Job(capacity_mib, conf)
    job.at(3).new(held_mib)
    job.at(4).new(requested_mib)

    report = explain(job.snapshot())

    assert (report.out_of_memory, causes(report), report.findings[0].location) == (True, [cause], "/work/train.py:4")
    assert replay_snapshot(loaded(job.snapshot()), None, None).out_of_memory


def test_retries_without_an_oom_are_told_from_empty_cache():
    def job_that(gives_back):
        job = fragmented(capacity_mib=1400, last_mib=350)
        job.free(job.last)
        gives_back(job)
        job.at(31).new(450)
        return job.snapshot()

    assert causes(explain(job_that(lambda job: None))) == ["fragmentation"]
    assert causes(explain(job_that(lambda job: job.at(29).allocator.empty_cache()))) == []


def test_each_device_is_reported_and_the_one_that_failed_comes_first():
    healthy, failed = trained(12, lambda job: job.at(12).new(20)).snapshot(), fragmented().snapshot()
    segments = healthy["segments"] + [segment | {"device": 2} for segment in failed["segments"]]
    both = {"segments": segments, "device_traces": [*healthy["device_traces"], [], *failed["device_traces"]]}

    report = explain(both)

    assert (list(report.devices), causes(report)) == (["0", "2"], ["fragmentation", "leak"])
    assert report.findings[0].summary.startswith("GPU 2: ")
    assert replay_snapshot(loaded(both), None, None).devices["2"]["out_of_memory"]


def test_every_schema_without_a_trace_gives_the_final_state_and_no_peak():
    snapshot = fragmented().snapshot()
    oldest = copy.deepcopy(snapshot["segments"])
    for segment in oldest:
        del segment["segment_pool_id"], segment["is_expandable"]
        for block in segment["blocks"]:
            entry = {"addr": block.pop("address"), "real_size": block.pop("requested_size")}
            block["history"] = [entry | {"frames": block.pop("frames")}]

    for form in (snapshot["segments"], {"segments": snapshot["segments"]}, {"segments": oldest, "device_traces": [[]]}):
        for protocol in (2, 3, 4, 5):
            report = explain(gzip.compress(pickle.dumps(form, protocol)))
            assert list(report.devices["0"].values())[:4] == [None, None, 36 * MIB, 900 * MIB]
            assert (
                not report.findings
                and "train.py:22 (36 MiB in all) are still alive, so PyTorch cannot release the 864 MiB"
                in report.notes[0]
            )


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_a_trace_may_leave_out_one_kind_of_free(skipped):
    snapshot = trained(3).snapshot()
    thinned = [event for event in snapshot["device_traces"][0] if event["action"] != skipped]

    assert explain(snapshot | {"device_traces": [thinned]}).devices["0"]["peak_allocated"] == 184 * MIB


def test_slack_in_a_block_older_than_the_trace_is_recovered():
    job = Job(most_events=5)
    job.free(job.new(20), job.new(30))
    first, second = job.new(4), job.new(4)
    job.free(first)
    padded = job.new(3.5)
    job.free(second)
    job.new(5)
    job.free(padded)

    assert explain(job.snapshot()).devices["0"]["peak_allocated"] == 9 * MIB


def test_the_real_commands_need_no_torch_and_keep_names_as_text(project):
    job = fragmented()
    job.allocator.frames[1]["filename"] = "/work/[red]\x1b[2Jtrain.py"
    path = dump(project.folder, job.snapshot())
    project.write("raise ImportError('no torch here')", "torch.py")

    explained, replayed = project.oomwise("explain", path), project.oomwise("replay", path)

    assert "[red]\\x1b[2Jtrain.py:30" in explained.stdout and len(explained.stdout.splitlines()) <= 24
    assert "900 MiB  100%  work/train.py:21, 3 blocks" in explained.stdout
    assert replayed.stdout.startswith("oomwise: does not fit.")
    assert "export PYTORCH_CUDA_ALLOC_CONF=" in replayed.stdout and "driver calls" in replayed.stdout


def test_replay_ranks_settings_and_takes_another_capacity_or_setting(project):
    def replay(*options):
        return json.loads(
            project.oomwise("replay", dump(project.folder, fragmented().snapshot()), "--json", *options).stdout
        )

    recorded = replay()
    rows = recorded["devices"]["0"]["alternatives"]
    order = [
        (row["out_of_memory"], row["peak_reserved"], row["driver_calls"]) for row in rows if not row["out_of_memory"]
    ]

    assert (recorded["out_of_memory"], recorded["devices"]["0"]["capacity"]) == (True, 1000 * MIB)
    assert order and order == sorted(order) and rows[-1]["out_of_memory"]
    assert replay("--capacity", "2GiB")["devices"]["0"]["peak_reserved"] == 1300 * MIB
    assert not replay("--conf", "expandable_segments:True")["out_of_memory"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_trace_longer_than_the_readers_chunks_keeps_every_event(protocol):
    snapshot = trained(1000).snapshot()
    events = snapshot["device_traces"][0]
    for number, event in enumerate(events):
        event |= {"time_us": 2**50 + number, "pool_id": (0, number % 3), "frames": list(event["frames"])}
    events[1500]["user_metadata"] = "x" * 3 * MIB

    trace = loaded(pickle.dumps(snapshot, protocol)).devices[0].events

    read = [(trace[at].action, trace[at].address, trace[at].pool, trace.times_us[at]) for at in range(len(trace))]
    assert read == [(event["action"], event["addr"], event["pool_id"], event["time_us"]) for event in events]


def test_long_stacks_that_end_in_a_new_frame_are_read():
    snapshot = trained(20).snapshot()
    events = snapshot["device_traces"][0]
    shared = [{"filename": "train.py", "line": line, "name": "f"} for line in range(400)]
    for number, event in enumerate(events):
        del event["frames"]
        frames = [*shared[250 * bool(number) :], {"filename": "train.py", "line": number, "name": "g"}]
        events[number] = {"frames": frames} | event

    assert len(loaded(pickle.dumps(snapshot, 4)).devices[0].events) == len(events)


def test_a_folder_of_the_users_that_is_called_lib_keeps_its_line():
    job = Job()
    job.at(12, file="/home/me/proj/lib/model.py").new(30)

    (line,) = explain_job(job).devices["0"]["lines"]

    assert line["location"] == "/home/me/proj/lib/model.py:12"


class Dangerous:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


def saved_by_torch(**options):
    buffer = io.BytesIO()
    torch.save({"weight": torch.ones(3)}, buffer, **options)
    return buffer.getvalue()


WHOLE = pickle.dumps(fragmented().snapshot())
DEEP = 300_000
BAD_FILES = {
    "would run code": pickle.dumps({"segments": [Dangerous()]}),
    "would run code (": pickle.dumps(Dangerous(), 2),
    "checkpoint": saved_by_torch(),
    "model checkpoint": saved_by_torch(_use_new_zipfile_serialization=False),
    "truncated": WHOLE[: len(WHOLE) // 2],
    "is truncated": b"\x80\x04X\xff\xff\xff\xffabc",
    "no list of segments": pickle.dumps({"epoch": 3}),
    "not a list of dicts": b"\x80\x04" + b"]" * DEEP + b"a" * (DEEP - 1) + b".",
    "nests data in tuples": b"\x80\x04}K\x00" + b"\x85" * DEEP + b"K\x00s.",
    "damaged at byte": b"\x80\x02}r\xff\xff\xff\xff.",
    "repeats its own": pickle.dumps({"segments": [{"blocks": [{}] * 50_000}] * 50_000}),
    "no valid 'total_size'": pickle.dumps({"segments": [{"address": 0, "total_size": -1}]}),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, monkeypatch, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.pickle").write_bytes(BAD_FILES[problem])

    with pytest.raises(OomwiseError) as raised:
        oomwise.explain("bad.pickle")

    assert problem in str(raised.value) and "\n" not in str(raised.value)
    assert os.listdir() == ["bad.pickle"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files")
def test_bad_input_to_replay_exits_with_2(project):
    with dump(project.folder, {"segments": []}, "huge.pickle").open("ab") as file:
        file.truncate(5 * 2**30)
    dump(project.folder, fragmented().snapshot())
    dump(project.folder, fragmented().snapshot()["segments"], "still.pickle")
    project.write("CUDA out of memory.", "train.log")

    for arguments, problem in (
        (["huge.pickle"], "over the 4 GiB limit"),
        (["still.pickle"], "no trace"),
        (["train.log"], "oomwise explain"),
        (["snapshot.pickle", "--conf", "max_split_size:128"], "max_split_size_mb"),
        (["snapshot.pickle", "--conf", "per_process_memory_fraction:0.5"], "--capacity"),
    ):
        done = project.oomwise("replay", *arguments)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert problem in done.stderr


def answers_or_refuses(snapshot):
    try:
        report = explain(snapshot)
        assert all(device["final_allocated"] <= device["final_reserved"] for device in report.devices.values())
        json.dumps([report.to_dict(), replay_snapshot(loaded(snapshot), 700 * MIB, None).to_dict()])
    except OomwiseError as error:
        assert "\n" not in str(error) or "would run code" in str(error)


@given(st.lists(st.tuples(st.integers(2, len(WHOLE) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes_never_crash_the_reader(changes):
    data = bytearray(WHOLE)
    for position, byte in changes:
        data[position] = byte

    answers_or_refuses(bytes(data))


ODD_VALUES = st.sampled_from(
    [None, 0, 1, 512, 2 * MIB, 300 * MIB, 1 << 60, "oom", "segment_free", "alloc", [], {}, 1.5]
)


@given(st.sampled_from(["", "expandable_segments:True"]), st.sampled_from([None, 9]), st.data())
def test_damaged_entries_never_crash_the_reader(conf, most_events, data):
    snapshot = fragmented(conf=conf, most_events=most_events).snapshot()
    trace, segments = snapshot["device_traces"][0], snapshot["segments"]
    entry = data.draw(st.sampled_from([*trace, *segments, *(block for one in segments for block in one["blocks"])]))
    entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(ODD_VALUES)
    if data.draw(st.booleans()):
        del trace[data.draw(st.integers(0, len(trace) - 1))]

    answers_or_refuses(snapshot)
