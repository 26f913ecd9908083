"""Control groups, the kernel's counters and mounts, read from fixture folders."""

import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from oomwise._base.sizes import MIB
from oomwise.evidence.records import GpuUse, Limit, ProcessMemory
from oomwise.supervise import limits, process_tree
from oomwise.supervise.cgroups import find_cgroup
from oomwise.supervise.folders import vanishes_with_container
from oomwise.supervise.gpus import GpuWatcher
from oomwise.supervise.kill_reasons import KillDetector

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
V1_MOUNT = "36 32 0:33 {root} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n"
NO_LIMIT_V1 = "9223372036854771712\n"


def lay(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def slurm(tmp_path):
    return lay(
        tmp_path,
        {
            "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
            "proc/self/mountinfo": V2_MOUNT,
            "proc/vmstat": "nr_free_pages 5\noom_kill 4\n",
            "sys/fs/cgroup/slurm/memory.max": "9000\n",
            "sys/fs/cgroup/slurm/job_7/memory.max": "4000\n",
            "sys/fs/cgroup/slurm/job_7/memory.current": "3900\n",
            "sys/fs/cgroup/slurm/job_7/memory.stat": "anon 800\nshmem 100\nactive_file 1000\ninactive_file 2000\n",
            "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
            "sys/fs/cgroup/slurm/job_7/step_0/memory.events": "oom 1\noom_kill 1\n",
        },
    )


def test_v2_takes_the_tightest_ancestor_and_leaves_out_the_page_cache(slurm):
    cgroup = find_cgroup(slurm)

    assert (cgroup.limit_bytes, cgroup.used_bytes(), cgroup.oom_kills()) == (4000, 900, 1)
    assert limits.Limits(None, cgroup).headrooms(500, None)[Limit("cgroup", 4000)] == 3100


def test_v1_in_a_container_whose_group_is_mounted_as_the_top(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
        "proc/self/mountinfo": V2_MOUNT + V1_MOUNT.format(root="/docker/abc"),
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "2048\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
        "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
    }
    cgroup = find_cgroup(lay(tmp_path, files))

    assert (cgroup.version, cgroup.limit_bytes, cgroup.used_bytes(), cgroup.oom_kills()) == (1, 2048, 1500, 3)


@pytest.mark.parametrize(("inherited", "expected"), [(NO_LIMIT_V1, None), ("777\n", 777)])
def test_v1_without_a_limit_of_its_own(tmp_path, inherited, expected):
    files = {
        "proc/self/cgroup": "4:memory:/not/mounted/here\n",
        "proc/self/mountinfo": V1_MOUNT.format(root="/"),
        "sys/fs/cgroup/memory/memory.limit_in_bytes": NO_LIMIT_V1,
        "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {inherited}",
    }
    assert find_cgroup(lay(tmp_path, files)).limit_bytes == expected


def test_no_cgroups_or_unreadable_ones(tmp_path):
    assert find_cgroup(tmp_path) is None
    assert find_cgroup(lay(tmp_path, {"proc/self/cgroup": "junk\n", "proc/self/mountinfo": "junk - x\n"})) is None


EVENTS = "sys/fs/cgroup/slurm/job_7/step_0/memory.events"


@pytest.mark.parametrize(
    ("changes", "signal_name", "killer"),
    [
        ({EVENTS: "oom_kill 2\n"}, "SIGKILL", "kernel-oom"),
        ({EVENTS: "oom_kill 2\n"}, None, "probable-kernel-oom"),
        ({"proc/vmstat": "oom_kill 5\n"}, "SIGKILL", "other"),
        ({}, "SIGKILL", "other"),
        ({}, None, None),
    ],
)
def test_the_cgroups_counter_tells_an_oom_kill_from_another(slurm, changes, signal_name, killer):
    killers = KillDetector(find_cgroup(slurm), slurm)
    lay(slurm, changes)

    assert killers.identify(signal_name, [41], cpu_s=1.0) == killer


@pytest.mark.parametrize(
    ("late_s", "kills", "signal_name", "killer"),
    [
        (30, 1, "SIGKILL", "time-limit"),
        (-30, 2, "SIGTERM", "time-limit"),
        (-90, 1, "SIGTERM", None),
        (30, 2, "SIGKILL", "kernel-oom"),
        (3600, 2, "SIGKILL", "kernel-oom"),
        (3600, 1, "SIGKILL", "other"),
    ],
)
def test_slurms_end_time_may_have_been_extended(slurm, monkeypatch, late_s, kills, signal_name, killer):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) - late_s))
    killers = KillDetector(find_cgroup(slurm), slurm)
    lay(slurm, {EVENTS: f"oom_kill {kills}\n"})

    assert killers.identify(signal_name, [41], cpu_s=1.0) == killer


def slurm_room(host, total_mib):
    rooms = host.headrooms(total_mib * MIB, None)
    return [(limit.bytes // MIB, room // MIB) for limit, room in rooms.items() if limit.source == "slurm"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MEM_PER_NODE": "900"}, [(900, 800)]),
        ({"MEM_PER_CPU": "200", "CPUS_ON_NODE": "4"}, [(800, 700)]),
        ({"MEM_PER_NODE": "0"}, []),
        ({"MEM_PER_CPU": "200", "CPUS_ON_NODE": "4(x2)"}, []),
    ],
)
def test_slurms_allocation_is_a_limit_where_no_cgroup_has_one(slurm, monkeypatch, variables, expected):
    monkeypatch.setattr(limits.os, "environ", {f"SLURM_{name}": value for name, value in variables.items()})

    assert slurm_room(limits.Limits(None, None), 100) == expected
    assert slurm_room(limits.Limits(None, find_cgroup(slurm)), 100) == []


def test_an_allocation_that_the_job_outlives_is_not_enforced(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "900")
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(limits, "time", clock)
    now = 0
    host, seen = limits.Limits(None, None), []
    for after_s, total_mib in ((500, 800), (119, 1000), (2, 1000), (1, 800)):
        now += after_s
        seen += slurm_room(host, total_mib)

    assert seen == [(900, 100), (900, -100)]


def test_without_a_cgroup_the_kernels_log_and_counter_tell(tmp_path):
    lay(tmp_path, {"proc/vmstat": "oom_kill 0\n", "dev/kmsg": "3,1,5,-;Out of memory: Killed process 40 (python)\n"})
    of_victim, of_bystander = KillDetector(None, tmp_path), KillDetector(None, tmp_path)
    lay(tmp_path, {"proc/vmstat": "oom_kill 1\n"})
    with (tmp_path / "dev/kmsg").open("a") as log:
        log.write("3,2,9,-;Out of memory: Killed process 41 (python) total-vm:9kB\n")

    assert of_victim.identify("SIGKILL", [41], None) == "kernel-oom"
    assert of_bystander.identify("SIGKILL", [40], None) == "probable-kernel-oom"
    assert KillDetector(None, tmp_path / "nothing").identify("SIGKILL", [40], None) is None


def test_a_shared_mapping_that_one_worker_has_touched_is_not_private():
    kib = {"Anonymous": 900, "Pss": 900, "Pss_Anon": 400, "Pss_Shmem": 500, "Private_Dirty": 550, "Shared_Dirty": 850}

    assert process_tree.memory_from_rollup(7, kib) == (7, 900 * 1024, 900 * 1024, 50 * 1024)


def test_a_system_without_proportional_memory_records_what_it_has_and_says_so(monkeypatch):
    monkeypatch.setattr(process_tree, "read_counters", lambda _: {})
    tree = process_tree.ProcessTree(psutil.Process().pid)

    (reading,) = tree.measure_exactly()
    monkeypatch.setattr(limits.sys, "platform", "darwin")

    assert reading.resident > 0 and (reading.proportional, reading.private) == (None, None)
    assert "container limits" in limits.missing_on_this_system()


@pytest.mark.parametrize(("gained_mib", "expected_mib"), [(250, 250), (9000, 400), (-9000, 200)])
def test_without_smaps_rollup_the_systems_gain_bounds_what_workers_add(monkeypatch, gained_mib, expected_mib):
    meminfo = {"Active(anon)": 10_000 * 1024}
    monkeypatch.setattr(process_tree, "read_counters", lambda path: meminfo if path.name == "meminfo" else {})
    monkeypatch.setattr(process_tree, "_resident_bytes", lambda _: 0)
    tree = process_tree.ProcessTree(psutil.Process().pid)
    meminfo["Inactive(anon)"] = gained_mib * 1024
    readings = [ProcessMemory(pid, size * MIB, None, None) for pid, size in enumerate((200, 100, 100))]

    assert tree.total_bytes(readings) == expected_mib * MIB
    assert limits.missing_on_this_system() == ["memory shared between processes"]


@pytest.mark.parametrize(
    ("folder", "root_type", "in_container", "vanishes"),
    [
        ("/app/.oomwise", "overlay", False, True),
        ("/app/.oomwise", "ext4", False, False),
        ("/data/out", "overlay", True, False),
        ("/database/out", "overlay", True, True),
        ("/tmp/out", "overlay", True, True),
        ("/tmp/out", "ext4", False, False),
    ],
)
def test_which_folders_vanish_with_a_container(folder, root_type, in_container, vanishes):
    mounts = {"/": root_type, "/data": "nfs4", "/tmp": "tmpfs"}

    assert vanishes_with_container(Path(folder), mounts, in_container) == vanishes


def answer_nvml(monkeypatch, **answers):
    """Each answer is a value, or a function of the call's arguments."""
    usual = {
        "nvmlInit": None,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": "card",
        "nvmlDeviceGetMaxMigDeviceCount": 0,
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=100, used=80),
        "nvmlDeviceGetComputeRunningProcesses": users({5: 30, 6: 50}),
        "nvmlDeviceGetGraphicsRunningProcesses": [],
        "nvmlDeviceGetUUID": b"GPU-ab",
    }
    for name, answer in (usual | answers).items():
        monkeypatch.setattr(pynvml, name, answer if callable(answer) else lambda *_, answer=answer: answer)


def users(sizes):
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in sizes.items()]


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)


def test_other_users_of_a_gpu_are_named_only_if_our_own_pid_shows(monkeypatch):
    answer_nvml(monkeypatch, nvmlDeviceGetGraphicsRunningProcesses=refuse, nvmlDeviceGetMaxMigDeviceCount=refuse)

    assert GpuWatcher().read([5]) == [GpuUse("ab", 100, 80, 30, [6])]
    assert GpuWatcher().read([99]) == [GpuUse("ab", 100, 80, None, [])]


def test_programs_that_render_count_once_whether_ours_or_not(monkeypatch):
    answer_nvml(monkeypatch, nvmlDeviceGetGraphicsRunningProcesses=users({5: 30, 7: 4, 8: 9}))

    assert GpuWatcher().read([5, 7]) == [GpuUse("ab", 100, 80, 34, [8, 6])]


def test_under_mig_the_slices_are_read(monkeypatch):
    answer_nvml(
        monkeypatch,
        nvmlDeviceGetMaxMigDeviceCount=7,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda _, index: "slice" if index == 2 else refuse(),
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(total=90, used=80) if handle == "slice" else refuse(),
        nvmlDeviceGetUUID="MIG-cd",
    )

    assert GpuWatcher().read([5]) == [GpuUse("cd", 90, 80, 30, [6])]
