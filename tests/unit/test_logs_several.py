"""`explain` takes several logs, or a folder of them, and gives one verdict."""

import gzip
import json
import os
import pickle

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from log_samples import BACKWARD, message, prefixed, steps

import oomwise
from oomwise.cli import _oomwise as cli
from oomwise.evidence.logs.log_files import group_by_job, logs_in

TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files):
        """Writes the files, each newer than the one before, and returns their names."""
        for age, (name, content) in enumerate(files.items()):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            os.utime(name, (1e9 + age, 1e9 + age))
        return list(files)

    return write


@pytest.mark.parametrize("as_folder", [True, False])
def test_a_job_s_two_streams_are_one_log(write, as_folder):
    names = write({"job-7.err": BACKWARD + message(), "job-7.out": steps(1, 30)})

    done = CliRunner().invoke(cli, ["explain", "--json", *(["."] if as_folder else names)], catch_exceptions=False)

    report = json.loads(done.stdout)
    assert [(one["cause"], one["step"]) for one in report["findings"]] == [("device-full", 30)]
    assert "job-7.err and job-7.out" in report["outcome"] and report["notes"] == []


def test_one_stream_can_explain_the_other_s_kill(write):
    names = write({"a.e12": "Killed\n", "a.o12": "TERM_RUNLIMIT: job killed after reaching LSF run time limit.\n"})

    assert not oomwise.explain(names).out_of_memory


def test_another_job_s_time_limit_does_not(write):
    names = write({"1.out": "Killed\n", "2.out": "TERM_RUNLIMIT: job killed after reaching LSF run time limit.\n"})

    assert oomwise.explain(names).out_of_memory


def test_the_rank_with_the_fullest_error_is_chosen(write):
    logs = [TIMEOUT, prefixed("[rank1]: ", message()), "RuntimeError: CUDA error: out of memory\n"]
    write({f"run/attempt_0/{rank}/stderr.log": log for rank, log in enumerate(logs)})

    report = oomwise.explain(".")

    assert [(one.cause, one.rank) for one in report.findings] == [("device-full", 1)]
    assert "(undetermined) in run/attempt_0/2/stderr.log" in report.notes[0] and "/0/stderr.log" in report.notes[1]


def test_of_equal_failures_the_newest_is_chosen(write):
    write({"b.log": message(request=2), "a.log.gz": gzip.compress(message(request=3).encode()), "c.log": "done\n"})

    assert oomwise.explain(".").figures["requested"] == 3 * 2**30


def test_without_a_failure_the_notes_say_which_log_they_are_on(write):
    report = oomwise.explain(write({"a.log": TIMEOUT, "b.log": "done\n"}))

    assert not report.out_of_memory and report.notes[0].startswith("a.log: An NCCL timeout")


def test_a_folder_s_other_files_are_left_alone(write):
    others = ["fit.py", "README.md", ".git/x.log", "data/7.txt", "env/pyvenv.cfg", "env/lib/x.log", "a/b/c/d/x.log"]
    write(dict.fromkeys([*others, "nohup.out", "console.txt", "user_logs/std_log.txt"], "text"))
    os.mkfifo("pipe.log")

    assert list(logs_in(".")) == ["console.txt", "nohup.out", "user_logs/std_log.txt"]


def test_a_file_that_is_no_log_is_named_and_passed_over(write):
    write({"a.out": b"\x7fELF\x02\x01\x01" * 9, "empty.err": "", "job.log": message()})

    (note,) = oomwise.explain(".").notes

    assert note.startswith("Not read: a.out is binary")


@pytest.mark.parametrize(
    ("files", "paths", "says"),
    [
        ({"fit.py": "pass"}, ".", "holds no recording, and no .log"),
        ({"a.out": "", "a.err": ""}, ".", "all empty"),
        ({"a.log": "done"}, ["a.log", "b.log"], "b.log does not exist"),
        ({"a.log": "done", "run/1.oomwise.jsonl": "{}"}, ["a.log", "run"], "run is a recording: pass it alone"),
        ({"a": pickle.dumps({}), "b": pickle.dumps({})}, ["a", "b"], "a is a snapshot: pass it alone"),
        ({}, [], "nothing to explain"),
    ],
)
def test_bad_input_gets_one_line(write, files, paths, says):
    write(files)

    with pytest.raises(oomwise.OomwiseError, match=says):
        oomwise.explain(paths)


STREAMS = [("slurm-{}.out", "slurm-{}.err"), ("fit.o{}", "fit.e{}"), ("{}/stdout.log", "{}/stderr.log.gz")]


@given(st.sets(st.integers(0, 10**6), min_size=1, max_size=6), st.sampled_from(STREAMS), st.randoms())
def test_files_are_paired_by_job(jobs, streams, random):
    pairs = [sorted(name.format(job) for name in streams) for job in jobs]
    paths = [path for pair in pairs for path in pair] * 2
    random.shuffle(paths)

    assert sorted(map(sorted, group_by_job(paths))) == sorted(pairs)
