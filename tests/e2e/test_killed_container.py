"""A kill that takes the whole container, oomwise included. SIGKILL to the process group stands in for the kernel's."""

import contextlib
import os
import signal
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from generated_recordings import GIB, START, Node
from harness import MIB, OOMWISE, TIMEOUT_S, records_in, with_prelude

from oomwise._base.devices import HOST
from oomwise.evidence.reader import RecordingReader
from oomwise.supervise import adviser, monitor

EARLIER_RUN = "an earlier run of this job died"
# The real command, which reads its cgroup from plain files in the working folder.
IN_A_POD = [
    sys.executable,
    "-c",
    "import pathlib, runpy; from oomwise.supervise import cgroups; "
    "cgroups.find_cgroup.__defaults__ = (pathlib.Path('pod'),); runpy.run_module('oomwise', run_name='__main__')",
]
LIMIT_BYTES = 1024 * MIB
# `charge` does the kernel's part: it counts the job's memory, and at the limit it kills every process.
KERNEL = f"""
import os, signal, time
def charge(cache_bytes=0):
    _, resident, shared, *_ = map(int, open("/proc/self/statm").read().split())
    used_bytes = (resident - shared) * os.sysconf("SC_PAGESIZE")
    if used_bytes > {LIMIT_BYTES}:
        os.killpg(0, signal.SIGKILL)
    for name, text in ("stat", f"inactive_file {{cache_bytes}}"), ("current", used_bytes + cache_bytes):
        with open("pod/new", "w") as file:
            print(text, file=file)
        os.replace("pod/new", f"pod/cgroup/memory.{{name}}")
    return used_bytes
"""
LEAK = KERNEL + with_prelude(f"""
    kept = []
    while True:
        train_step()
        is_near = charge() > 0.9 * {LIMIT_BYTES}
        kept.append(torch.ones(2**19 if is_near else 2**22))
        time.sleep(0.05 if is_near else 0.02)
    """)


@pytest.fixture
def pod(project):
    (project.folder / "pod/proc/self").mkdir(parents=True)
    project.write("0::/\n", "pod/proc/self/cgroup")
    project.write("30 23 0:26 / /cgroup rw - cgroup2 cgroup2 rw\n", "pod/proc/self/mountinfo")
    project.write(str(LIMIT_BYTES), "pod/cgroup/memory.max")
    return project


def wait_until_gone(folder):
    """A killed job's pipes close before it has finished dying."""
    with contextlib.suppress(psutil.NoSuchProcess):
        job = psutil.Process(records_in(folder, "launch")[-1]["pid"])
        while job.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)


@pytest.mark.variant
def test_the_verdict_reaches_the_log_before_the_kill_and_again_after_the_restart(pod):
    command = [*IN_A_POD, "run", "--out", "out", "train.py"]
    pod.write(LEAK)

    killed = pod.call(command, start_new_session=True)
    wait_until_gone(pod.folder / "out")
    report = pod.explain("out")
    pod.write("")
    restarted, once_more = pod.call(command), pod.call(command)

    assert killed.returncode == -signal.SIGKILL
    assert killed.stderr.count("is left of the container's limit of 1 GiB") == 1
    assert killed.stderr.count("the verdict so far") == killed.stderr.count("leak (host): `kept` grew") == 1
    assert report["out_of_memory"] and "killed together with oomwise" in report["outcome"]
    assert [(finding["cause"], finding["holder"]) for finding in report["findings"]] == [("leak", "kept")]
    assert f"{EARLIER_RUN} before it could print its verdict, which is:\noomwise: out of memory." in restarted.stderr
    assert "leak (host): `kept` grew" in restarted.stderr and restarted.returncode == 0
    assert EARLIER_RUN not in once_more.stderr


def test_page_cache_up_to_the_limit_gets_no_warning(pod):
    pod.write(f"{KERNEL}charge({LIMIT_BYTES} - 20 * 2**20)\nblock = b'x' * 2**24\ntime.sleep(0.8)")
    pod.call([sys.executable, "-c", f"{KERNEL}charge({LIMIT_BYTES} - 20 * 2**20)"])

    done = pod.call([*IN_A_POD, "run", "--out", "out", "train.py"])

    assert records_in(pod.folder / "out", "sample")[-1]["limit"] == ["cgroup", LIMIT_BYTES]
    assert done.returncode == 0 and "warning" not in done.stderr


@pytest.mark.variant
def test_a_job_that_keeps_coming_near_its_slurm_allocation_is_warned_once(pod):
    source = (
        "import time\nfor _ in range(3):\n    block = b'x' * 190 * 2**20; time.sleep(0.4); del block; time.sleep(0.2)"
    )
    (pod.folder / "pod/cgroup/memory.max").unlink()

    done = pod.call([*IN_A_POD, "run", pod.write(source)], {"SLURM_MEM_PER_NODE": "205"})

    assert done.stderr.count("is left of the Slurm allocation of 205 MiB") == 1
    assert "verdict so far" not in done.stderr and "no memory problem found" in done.stderr


def test_a_pod_that_is_deleted_did_not_run_out_of_memory(project):
    source = """
        import signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(flush=True)
        time.sleep(60)
    """
    with project.start([*OOMWISE, "run", project.write(source)], start_new_session=True) as supervisor:
        supervisor.stdout.readline()
        (folder,), deadline = (project.folder / ".oomwise").glob("*-*"), time.monotonic() + TIMEOUT_S
        supervisor.terminate()
        while not records_in(folder, "stop") and time.monotonic() < deadline:
            time.sleep(0.02)
        os.killpg(supervisor.pid, signal.SIGKILL)
    wait_until_gone(folder)

    other, restarted = (project.oomwise("run", project.write("", name)) for name in ("other.py", "train.py"))

    assert EARLIER_RUN not in other.stderr
    assert "which is:\noomwise: no sign that memory ran out. train.py was sent SIGTERM" in restarted.stderr


def full_node(folder, silent_s):
    """A launch on another machine that has leaked up to its limit, and whose last heartbeat was that long ago."""
    node = Node(folder, at=time.time() - START - silent_s - 30)
    node.rank(None, leak=GIB, device=HOST)
    node.sample(22, 63 * GIB + 512 * MIB)
    for file in folder.iterdir():
        os.utime(file, (time.time() - silent_s,) * 2)


@pytest.mark.parametrize(("silent_s", "says"), [(130, "killed together with oomwise"), (60, "no record of how")])
def test_explain_waits_before_it_calls_another_node_dead(project, silent_s, says):
    full_node(project.folder / "out", silent_s)

    assert says in project.explain("out")["outcome"]


def test_a_pod_that_has_only_just_died_is_found_at_the_second_look(tmp_path, monkeypatch, capfd):
    full_node(tmp_path, silent_s=0)
    (own_file := tmp_path / "9-supervisor-new.oomwise.jsonl").touch()
    watcher = adviser.Adviser(RecordingReader(tmp_path, "9"), "9", own_file, "torchrun")
    watcher.report_dead_run()
    at_first, later = capfd.readouterr().err, time.monotonic() + 41

    os.utime(own_file, (time.time() + 36,) * 2)
    monkeypatch.setattr(adviser, "time", SimpleNamespace(monotonic=lambda: later))
    watcher.update(None)
    watcher.update(None)

    assert (at_first, capfd.readouterr().err.count(EARLIER_RUN)) == ("", 1)


def test_a_supervisor_with_nothing_to_write_keeps_its_file_fresh(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "HEARTBEAT_S", 0)
    monkeypatch.setattr(monitor.Sampler, "tick", lambda _: None)
    watcher, deadline = monitor.Monitor(tmp_path, "launch", "train.py", None), time.monotonic() + 10
    watcher.start(os.getpid())
    (file,) = tmp_path.iterdir()

    os.utime(file, (0, 0))
    while not (touched_at := file.stat().st_mtime) and time.monotonic() < deadline:
        time.sleep(0.02)
    watcher.finish(0)

    assert touched_at > 0


@pytest.mark.parametrize(("silent_s", "is_reported"), [(40, True), (0, False)])
def test_a_launch_on_another_node_is_a_peer_while_it_has_a_heartbeat(project, silent_s, is_reported):
    full_node(project.folder / "out", silent_s)

    done = project.oomwise("run", "--out", "out", project.write(""))

    assert ("oomwise: out of memory." in done.stderr, "`kept` grew" in done.stderr) == (is_reported, is_reported)
