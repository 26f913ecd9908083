import pytest
from cause_evidence import Run, names
from log_samples import causes, explain

from oomwise._base.devices import HOST


@pytest.mark.parametrize("is_seen_inside", [True, False])
@pytest.mark.parametrize(
    ("signal", "killer", "total", "confidence"),
    [
        ("SIGKILL", "kernel-oom", 100, "measured"),
        ("SIGKILL", "host-limit", 100, "measured"),
        ("SIGKILL", "probable-kernel-oom", 9201, "likely"),
        ("SIGKILL", "probable-kernel-oom", 9199, "possible"),
        ("SIGKILL", None, 9201, "possible"),
        ("SIGKILL", None, 9199, None),
        ("SIGKILL", "time-limit", 9900, None),
        ("SIGKILL", "other", 9900, None),
        ("SIGTERM", None, 9900, None),
    ],
)
def test_a_job_that_ends_without_a_word(signal, killer, total, confidence, is_seen_inside):
    run = Run(HOST).train().sample(total).ends(137, signal, killer)
    if not is_seen_inside:
        run.launch.processes.clear()
    report = run.explain()
    assert [(one.cause, one.confidence) for one in report.findings] == [("host-killed", confidence)] * bool(confidence)
    assert report.out_of_memory == bool(confidence)


@pytest.mark.parametrize(("size", "expected"), [(100, ["leak"]), (99, ["host-killed", "leak"])])
def test_waste_that_explains_the_death_takes_its_place(size, expected):
    assert names(Run(HOST, floor=800).grow(size).ends(137, "SIGKILL", "kernel-oom").explain()) == expected


@pytest.mark.parametrize(
    ("log", "confidence", "words"),
    [
        ("Out of memory: Killed process 7 (python) total-vm:9000kB, anon-rss:8000kB", "measured", "oomwise run"),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch.", "measured", "sbatch --mem"),
        ("Reason: OOMKilled", "measured", "docker run --memory"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "likely", "num_workers"),
        ("Killed", "likely", "oomwise run"),
    ],
)
def test_a_log_gets_the_fix_for_its_killer(log, confidence, words):
    (finding,) = explain(f"{log}\n").findings
    assert (finding.cause, finding.confidence) == ("host-killed", confidence)
    assert words in finding.fix


def test_a_log_whose_kill_has_another_reason():
    assert causes("slurmstepd: error: *** JOB 7 ON node0 CANCELLED DUE TO TIME LIMIT ***\nKilled\n") == []
