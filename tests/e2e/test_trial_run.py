"""A trial run harms no file: real writers and real kills, under each guard, as this user and as an ordinary one."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from harness import MIB, OOMWISE, can_unshare
from trial_machine import ATTEMPT, GUARDS, ORDINARY_ID, OVERLAYS, TEAM_ID, needs_mounts, under, with_mounts

import oomwise
from oomwise.cli import _oomwise as cli
from oomwise.supervise.trial_run import landlock, original_paths, processes, running, trial_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def wait_until(is_done):
    deadline = time.monotonic() + 30
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@under(*OVERLAYS, "overlay in RAM as ordinary")
def test_every_writer_sees_its_writes_and_leaves_no_trace(machine):
    for name in ("log.txt", "mapped.bin", "native.bin", "best.pt", "old/last.pt"):
        machine.make(machine.project / name, "precious")
    machine.make(machine.data / "labels.txt", "precious")
    sqlite3.connect(machine.make(machine.data / "study.db", "")).executescript("create table t (x)").connection.close()

    seen = machine.run_source(
        """
        import ctypes, mmap, sqlite3
        with open("log.txt", "a") as log, open("mapped.bin", "r+b") as mapped:
            log.write("!")
            mmap.mmap(mapped.fileno(), 0)[:3] = b"spa"
        ctypes.CDLL(None).truncate(b"native.bin", ctypes.c_long(3))
        subprocess.run("rm -r old; echo new > best.pt; mv ../data/labels.txt ../data/moved.txt", shell=True, check=True)
        with sqlite3.connect("../data/study.db") as study:
            study.execute("insert into t values (7)")
        texts = [Path(name).read_text() for name in ("log.txt", "mapped.bin", "native.bin", "best.pt")]
        rows = study.execute("select x from t").fetchall()
        print(json.dumps([texts, os.path.exists("old"), sorted(os.listdir("../data")), rows, os.getuid(), os.getcwd()]))
        """
    )

    assert seen[:4] == [["precious!", "spacious", "pre", "new\n"], False, ["moved.txt", "study.db"], [[7]]]
    assert seen[4:] == [ORDINARY_ID if machine.is_ordinary else os.getuid(), str(machine.project)]


@under("overlay as ordinary")
def test_a_teams_folder_is_as_writable_as_it_really_is(machine):
    log = machine.make(machine.project / "runs" / "first" / "log.txt", "precious")
    for path in (machine.project / "runs", log.parent, log):
        os.chown(path, 0, TEAM_ID)
        path.chmod(0o775)
    os.chown(machine.data, 0, 0)

    assert machine.run_source(
        """
        names = "runs/first/log.txt", "runs/first/new.txt", "../data/new.txt", "../new.txt"
        print(json.dumps([attempt(lambda: open(name, "a").write("!")) for name in names]))
        """
    ) == ["done", "done", "EACCES", "EACCES"]


@needs_mounts
@under(*OVERLAYS)
def test_other_mounts_are_overlaid_or_read_only(machine):
    for name in ("volume", "frozen", "deep"):
        machine.make(machine.project / name)
        machine.make(machine.data / name / "file", "precious")
    machine.make(machine.project / "settings.txt", "precious")
    machine.make(machine.project / "mounted.txt", "")
    machine.make(machine.data / "mounted.txt", "precious")
    # Linux stacks two overlays at most, so `deep` can take no other.
    mounts = """
        mount --bind ../data/volume volume; mount --bind -o ro ../data/frozen frozen
        mount --bind ../data/mounted.txt mounted.txt
        mount -t tmpfs none ../home; (cd ../home; mkdir one u1 w1 u2 w2; chmod 777 u2
        mount -t overlay -o lowerdir=../data/deep,upperdir=u1,workdir=w1 none one
        mount -t overlay -o lowerdir=one,upperdir=u2,workdir=w2 none "$0/deep")"""

    assert (
        machine.run_source(
            """
        names = "volume/file", "mounted.txt", "settings.txt", "new.txt", "frozen/file", "deep/file"
        print(json.dumps([[attempt(lambda: Path(name).write_text("new")), Path(name).read_text()] for name in names]))
        """,
            under=with_mounts(mounts, machine.project),
        )
        == [["done", "new"]] * 4 + [["EROFS", "precious"]] * 2
    )


@under(*OVERLAYS)
def test_a_project_in_shared_memory_is_guarded_too(machine):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as top:
        os.chmod(top, 0o755)
        machine.project = machine.working_folder = machine.make(Path(top, "project"))

        assert machine.run_source("print(json.dumps(attempt(lambda: os.remove('train.py'))))") == "done"


@under(*OVERLAYS)
def test_what_is_in_shared_memory_stays_and_nothing_new_is_left_there(machine):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as top:
        os.chmod(top, 0o755)
        best = machine.make(Path(top, "run", "best.pt"), "precious")
        (machine.project / "fast").symlink_to(best.parent)

        seen = machine.run_source(
            f"""
            read = Path("fast/best.pt").read_text()
            writes = Path("fast/best.pt").unlink, Path("fast/new.pt").touch, Path("{top}.new").touch
            print(json.dumps([read, *map(attempt, writes)]))
            """
        )

        assert seen == ["precious", "done", "done", "done"] and not os.path.exists(f"{top}.new")
        assert os.listdir(best.parent) == ["best.pt"] and best.read_text() == "precious"


@under(*OVERLAYS, "landlock")
def test_a_cache_keeps_new_downloads_and_nothing_in_it_changes(machine):
    hub = machine.home / ".cache/huggingface/hub"
    old, new = ["runs/best.pt", "models--a/blobs/1", "notes.txt"], ["models--a/blobs/2", "models--b/blobs/3"]
    for name in old:
        machine.make(hub / name, "precious")

    machine.run_source(
        f"""
        hub = Path(os.getenv("HF_HUB_CACHE", "{hub}"))
        for path in [hub / name for name in {old + new}] + [Path("{hub}", name) for name in {old}]:
            path.parent.mkdir(parents=True, exist_ok=True)
            attempt(lambda: path.write_text("new"))
        (hub / "models--b/link").symlink_to("blobs/3")
        print(json.dumps([attempt((hub / name).unlink) for name in {old}]))
        """
    )

    assert [(hub / name).read_text() for name in [*old, *new, "models--b/link"]] == ["precious"] * 3 + ["new"] * 3


@under("landlock")
def test_under_landlock_prepared_data_and_built_code_are_found_and_stay_as_they_are(machine):
    names = {"HF_DATASETS_CACHE": "huggingface/datasets", "TORCH_EXTENSIONS_DIR": "torch_extensions"}
    files = [machine.make(machine.home / ".cache" / name / "one" / "file", "precious") for name in names.values()]

    seen = machine.run_source(
        f"""
        files = [Path(os.environ[name], "one", "file") for name in {list(names)}]
        print(json.dumps([[one.read_text(), attempt(one.with_suffix(".lock").touch)] for one in files]))
        """
    )

    assert seen == [["precious", "done"]] * 2 and [os.listdir(one.parent) for one in files] == [["file"]] * 2


# Linux stacks two overlays at most, so such a mount takes no other, as Lustre takes none.
NO_OVERLAY = """
    mount -t tmpfs none ../layers; (cd ../layers; mkdir one u1 w1 u2 w2; chmod 777 u2
    mount -t overlay -o "lowerdir=$0,upperdir=u1,workdir=w1" none one
    mount -t overlay -o lowerdir=one,upperdir=u2,workdir=w2 none "$0")"""


@needs_mounts
@under(*OVERLAYS)
def test_where_a_mount_takes_no_overlay_named_folders_and_caches_get_a_copy(machine):
    machine.make(machine.top / "layers")
    for name in ("out/log.txt", "hf/datasets/set/rows", "other/file"):
        machine.make(machine.data / name, "precious")
    machine.make(machine.data / "out/large.pt", "x" * (MIB + 1))
    source = """
        os.chdir("../data")
        size = len(Path("out/large.pt").read_text())
        names = "out/log.txt", "out/new.pt", "hf/datasets/set/rows.lock", "out/large.pt", "other/file"
        outcomes = [attempt(lambda: open(name, "a").write("!")) for name in names]
        print(json.dumps([size, outcomes, attempt(Path("out/large.pt").unlink), open("out/log.txt").read()]))
    """
    script = machine.make(machine.project / "train.py", ATTEMPT + textwrap.dedent(source))

    seen = machine.run(
        script, "--out=../data/out/7", under=with_mounts(NO_OVERLAY, machine.data), env={"HF_HOME": machine.data / "hf"}
    )

    assert seen == [MIB + 1, ["done"] * 3 + ["EROFS"] * 2, "done", "precious!"]
    assert machine.stderr.splitlines()[-1] == "[('large.pt', None), ('log.txt', 'precious!'), ('new.pt', '!')]"


@needs_mounts
@under("overlay")
def test_an_old_folder_can_be_replaced_where_the_layer_takes_no_attributes(machine):
    machine.make(machine.project / "out" / "log.txt", "precious")
    source = f"""
        import os, pathlib, shutil
        from oomwise.supervise.trial_run import overlay
        mount = overlay._mount  # a ramfs has none, like a tmpfs before Linux 6.6
        overlay._mount = lambda *a, **k: mount(*[{{"tmpfs": "ramfs"}}.get(one, one) for one in a], **k)
        overlay.enter(pathlib.Path("{machine.scratch}"), True, [], {{}}, [])
        shutil.rmtree("out"), os.mkdir("out")
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(source)], cwd=machine.project, check=True)

    assert (machine.project / "out" / "log.txt").read_text() == "precious"


@pytest.mark.parametrize(
    ("use", "writes"),
    [
        ("tokens[::4096].sum(); tokens.flush()", False),
        ("tokens[5] = 1", True),
        ("numpy.asarray(tokens)[-1] = 1", True),
        ("(child := multiprocessing.Process(target=tokens[:9].fill, args=[1])).start(); child.join()", True),
        ("start(lambda: [tokens.fill(1), done.set(), time.sleep(60)]); done.wait()", True),
    ],
)
@under("overlay", "landlock")
def test_a_mapped_file_is_copied_only_once_it_is_written(machine, use, writes):
    os.truncate(machine.make(machine.data / "tokens.bin", "ab"), 16 * MIB)

    first = machine.run_source(
        f"""
        import multiprocessing, numpy, time
        start, done = lambda work: multiprocessing.Process(target=work, daemon=True).start(), multiprocessing.Event()
        tokens = numpy.memmap("../data/tokens.bin", offset=1)
        {use}
        print(json.dumps([int(tokens[0]), tokens.mode, len(tokens)]))
        """
    )

    assert first[1:] == ["r+", 16 * MIB - 1] and (writes or first[0] == ord("b"))
    assert machine.stderr.splitlines()[-1] == "[]" and machine.access["has_written"] == writes


@pytest.mark.needs(lmdb="1.4")
@under("overlay", "landlock")
def test_a_large_lmdb_is_read_without_a_copy(machine):
    import lmdb

    with lmdb.open(str(machine.data), map_size=64 * MIB) as database, database.begin(write=True) as rows:
        rows.put(b"image", bytes(17 * MIB))

    source = "import lmdb; print(len(lmdb.open('../data').begin(write={}).get(b'image')))"
    assert machine.run_source(source.format(False)) == 17 * MIB and machine.stderr.splitlines()[-1] == "[]"
    machine.start("-c", source.format(True)).communicate()
    assert machine.access["has_written"]


@pytest.mark.variant
@pytest.mark.skipif(not can_unshare(), reason="needs an overlay")
def test_fix_runs_again_with_a_copy_of_a_mapped_file_that_a_child_writes(project):
    with open(project.folder / "cache.bin", "wb") as cache:
        cache.truncate(16 * MIB)
    project.write(
        """
        import multiprocessing, numpy, torch
        cache = numpy.memmap("cache.bin")
        (child := multiprocessing.Process(target=cache.__setitem__, args=[0, 7])).start()
        child.join()
        assert cache[0] == 7
        """
    )

    done = project.oomwise("fix", "train.py")

    assert done.returncode == 0 and "runs again with a copy" in done.stderr, done.stderr
    assert not any((project.folder / "cache.bin").read_bytes())


@under("landlock")
def test_under_landlock_data_in_shared_memory_is_named_as_unguarded(machine):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as top:
        assert machine.run_source(f"print(json.dumps(attempt(Path('{top}/new').mkdir)))") == "EACCES"

    assert "cannot guard the files in /dev/shm, such as" in machine.stderr


@needs_mounts
@under("overlay")
def test_a_filesystem_that_is_not_known_to_take_an_overlay_gets_none(machine):
    seen = machine.run_source(
        """
        kinds = [line.split()[2] for line in open("/proc/self/mounts") if line.split()[1].endswith("/data")]
        print(json.dumps([kinds, attempt(Path("../data/new").touch)]))
        """,
        under=with_mounts("mount -t mqueue none ../data"),
    )

    assert seen == [["mqueue"], "EROFS"]


def test_where_a_limit_cannot_be_set_a_variable_marks_the_processes(monkeypatch):
    def rlimit(process, kind, limits=None):
        if limits is not None:  # as under gVisor
            raise psutil.AccessDenied(process.pid)
        return psutil.RLIM_INFINITY, psutil.RLIM_INFINITY

    monkeypatch.setattr(psutil.Process, "rlimit", rlimit)

    assert not processes._can_mark_by_limit.__wrapped__()


@under("landlock as ordinary", "landlock")
def test_landlock_forbids_what_the_copy_cannot_take_and_says_so(machine):
    machine.make(machine.project / "out" / "log.txt", "precious")
    machine.make(machine.project / "large.pt", "x" * (MIB + 1))
    machine.make(machine.data / "labels.txt", "precious")

    seen = machine.run_source(
        """
        import tempfile
        names = "out/log.txt", "out/new.pt", tempfile.mktemp(), "large.pt", "../data/labels.txt", "../data/new.txt"
        outcomes = [attempt(lambda: Path(name).write_text("new")) for name in names]
        print(json.dumps([outcomes, attempt(lambda: os.remove(names[4])), open(names[4]).read()]))
        """
    )

    assert seen == [["done"] * 3 + ["EACCES"] * 3, "EACCES", "precious"]
    assert "fails with PermissionError" in machine.stderr


@pytest.mark.skipif(not landlock.version(), reason="the system allows no landlock")
@under("overlay as ordinary")
def test_landlock_takes_over_where_namespaces_are_refused(machine):
    refusing = ["unshare", "--map-current-user", "--keep-caps", "sh", "-ec"]
    refusing += ['echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --ambient-caps=-all "$@"', "sh"]
    machine.is_ordinary = False  # the limit is set inside a namespace of the ordinary user's own
    prefix = ["setpriv", f"--reuid={ORDINARY_ID}", f"--regid={ORDINARY_ID}", "--clear-groups", *refusing]

    output, errors = machine.start(
        "-c", ATTEMPT + "print(attempt(Path('../data/new').touch))", under=prefix
    ).communicate()

    assert output == "EACCES\n" and "an overlay is not allowed here" in errors, errors


@under("none")
def test_with_no_guard_the_warning_says_what_is_at_risk(machine):
    assert machine.run_source("print(json.dumps(attempt(lambda: os.remove('train.py'))))") == "done"
    assert "outside it changes your real files" in machine.stderr


@pytest.mark.parametrize("command", ["fit", "fix"])
def test_with_no_guard_and_no_terminal_nothing_runs_without_the_flag(command, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "best_guard", lambda: running.FileGuard("none"))
    (script := tmp_path / "train.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)

    refused = CliRunner().invoke(cli, [command, script.name])
    assert "add --unguarded" in str(refused.exception) + refused.output and not (tmp_path / "ran").exists()
    CliRunner().invoke(cli, [command, "--unguarded", script.name])
    assert (tmp_path / "ran").exists()


@under(*GUARDS)
def test_the_caller_gets_what_was_removed_and_each_link(machine):
    for name in ("gone.pt", "out/best.pt", "kept.pt"):
        machine.make(machine.project / name, "old")

    machine.run_source(
        """
        import shutil
        os.remove("gone.pt"), shutil.rmtree("out"), os.mkdir("out"), os.symlink("/dev/null", "last.pt"), print(0)
        """
    )

    assert machine.stderr.splitlines()[-1] == "[('best.pt', None), ('gone.pt', None), ('last.pt', '')]"


@under("overlay", "landlock")
def test_a_repository_of_torchs_hub_is_never_mixed_with_another_version(machine):
    old = machine.make(machine.home / ".cache/torch/hub/me_models_main/utils.py", "old")

    machine.run_source(
        """
        import shutil
        os.chdir(Path(os.getenv("TORCH_HOME", "~/.cache/torch"), "hub").expanduser())
        shutil.rmtree("me_models_main"), print(0)
        for name in ("me_models_main", "me_other_main"):
            os.mkdir(name), Path(name, "hubconf.py").touch()
        """
    )

    assert os.listdir(old.parent) == ["utils.py"] and os.listdir(old.parents[1] / "me_other_main") == ["hubconf.py"]


@under(*GUARDS, "overlay in RAM as ordinary")
def test_the_caller_gets_each_file_that_was_written(machine):
    for name in ("log.txt", "untouched.txt"):
        machine.make(machine.project / name, "old")

    machine.run_source("os.mkdir('out'); print(Path('out/new').write_text('new') + open('log.txt', 'a').write('!'))")

    assert machine.stderr.splitlines()[-1] == "[('log.txt', 'old!'), ('new', 'new')]"


def test_paths_are_mapped_into_the_copy_and_back_but_not_those_that_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "best_guard", lambda: running.FileGuard("none"))
    monkeypatch.chdir(project := tmp_path.resolve())
    words, kept = [f"--out={project}/new/model.pt", f"{project}/kept/run", "/usr"], [project / "kept"]

    with trial_run(["echo", *words], {}, stdout=subprocess.PIPE, stderr=None, kept=kept) as process:
        seen = process.stdout.read().decode()

    assert [one == word for one, word in zip(seen.split(), words, strict=True)] == [False, True, True]
    assert original_paths(seen).split() == words


@under(*GUARDS)
def test_replaced_sources_are_what_runs_despite_cached_bytecode(machine):
    model = machine.make(machine.project / "package" / "model.py", "NAME = 'old'")
    shared = machine.make(machine.data / "shared.py", "NAME = 'old'")
    source = "import json, sys; sys.path.append('../data'); import shared, package.model as m\n"
    script = machine.make(machine.project / "train.py", source + "print(json.dumps([m.NAME, shared.NAME]))")
    subprocess.run([machine.python, "-E", script], cwd=machine.project, check=True, capture_output=True)
    replaced = {model: "NAME = 'new'", shared: "NAME = 'new'", script: script.read_text().replace("[m.", "[1, m.")}

    assert machine.run(script, replaced=replaced) == [1, "new", "new"]
    assert machine.run("-m", "train", replaced=replaced) == [1, "new", "new"]


@under(*GUARDS)
def test_results_and_downloads_are_kept_trackers_are_off_and_processes_share_memory(machine):
    seen = machine.run_source(
        f"""
        import multiprocessing
        hub, torch = os.getenv("HF_HUB_CACHE", "~/.cache/huggingface/hub"), os.getenv("TORCH_HOME", "~/.cache/torch")
        for name in ("{machine.kept}", f"{{hub}}/models--a", f"{{torch}}/hub/checkpoints", hub):
            Path(name).expanduser().mkdir(parents=True, exist_ok=True)
            Path(name, "file").expanduser().write_text("kept")
        with multiprocessing.get_context("fork").Manager() as manager:
            shared = manager.list([multiprocessing.Value("i", 3).value])[0]
        Path("/proc/self/comm").write_text("trainer")
        Path(os.devnull).write_text("nothing")
        print(json.dumps([shared, os.environ["WANDB_MODE"], sys.stdin.read(), os.readlink("/proc/self/ns/pid")]))
        """
    )

    assert seen == [3, "disabled", "", os.readlink("/proc/self/ns/pid")]
    assert [path.read_text() for path in machine.top.rglob("file")] == ["kept"] * 3


# It leaves an orphan in a session of its own, and a child that has dropped its variables.
STUBBORN = """
import os, signal, subprocess, sys, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
open("last.pt", "w").write("zeros")
orphan = subprocess.check_output("sleep 60 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
print(os.getpid(), int(orphan), subprocess.Popen(["sleep", "60"], env={"PATH": os.defpath}).pid, flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


def start_stubborn(machine):
    caller = machine.start("-c", STUBBORN, machine.kept / "finish")
    return caller, [psutil.Process(int(pid)) for pid in caller.stdout.readline().split()]


@pytest.mark.parametrize("ending", ["finish", "SIGINT", "SIGTERM", "SIGHUP", "SIGKILL", "the script's SIGKILL"])
@under("overlay", "overlay as ordinary", "landlock")
@pytest.mark.variant(after=12)
def test_however_it_ends_no_process_and_no_file_is_left(machine, ending):
    machine.make(machine.project / "last.pt", "precious")
    before, (caller, job) = machine.files(), start_stubborn(machine)

    if ending == "finish":
        (machine.kept / "finish").touch()
    else:
        os.killpg(caller.pid, getattr(signal, ending)) if ending.startswith("SIG") else job[0].kill()
    caller.wait(30)

    def is_clean():
        return all(map(is_gone, job)) and not os.listdir(machine.scratch)

    if ending == "SIGKILL":
        wait_until(is_clean)
    assert len(job) == 3 and is_clean() and machine.files() == before
    caller.communicate()


@under("overlay", "none")
def test_the_next_run_sweeps_up_after_a_kill_of_everything_and_spares_a_live_run(machine):
    (killed, its_job), (live, live_job) = start_stubborn(machine), start_stubborn(machine)
    for process in psutil.Process(killed.pid).children():
        if process != its_job[0]:
            process.kill()
    killed.kill()
    wait_until(lambda: is_gone(its_job[0]))
    assert len(os.listdir(machine.scratch)) == 2

    machine.start("-c", "pass").communicate()

    assert len(os.listdir(machine.scratch)) == 1 and all(map(is_gone, its_job)) and not any(map(is_gone, live_job))
    live.terminate()
    live.communicate(), killed.communicate()


@under("overlay", "none")
def test_a_command_that_cannot_start_is_bad_input(machine):
    errors = machine.start(command=[machine.project / "missing"]).communicate()[1]

    assert "OomwiseError: cannot start a trial run" in errors and not os.listdir(machine.scratch)


@pytest.mark.needs(huggingface_hub="0.30")
@under("overlay")
def test_nothing_is_pushed_to_the_hub(machine):
    assert machine.run_source(
        """
        os.environ["HF_HUB_OFFLINE"] = "1"  # a request would raise
        import huggingface_hub as hub
        repository = hub.create_repo("me/model").repo_id
        hub.HfApi().upload_file(path_or_fileobj="train.py", path_in_repo="train.py", repo_id=repository)
        upload = hub.upload_folder(folder_path=".", repo_id=repository, run_as_future=True)
        print(json.dumps([repository, upload.done()]))
        """
    ) == ["me/model", True]


@pytest.mark.variant
@under("overlay", "landlock")
def test_a_watched_job_with_ranks_and_workers_runs_inside(machine):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = sum(torch.utils.data.DataLoader(torch.ones(4), num_workers=1))
        dist.all_reduce(total)
        torch.save(total, f"rank{dist.get_rank()}.pt")
        if dist.get_rank() == 0:
            print(total.item())
        dist.destroy_process_group()
    """
    script = machine.make(machine.project / "train.py", source)
    watch = ["-m", "oomwise", "run", "--host-limit=8GiB", "--out", machine.kept, "--"]
    torchrun = [machine.python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

    assert machine.run(*watch, *torchrun, script) == 8
    assert oomwise.explain(machine.kept).to_dict()["findings"] == []


@pytest.mark.parametrize("arguments", [["explain", "job.log"], ["explain", "--json", "job.log"], ["--help"]])
def test_output_to_a_full_disk_gives_one_line(project, arguments):
    project.write("RuntimeError: CUDA error: out of memory", "job.log")
    with open("/dev/full", "w") as full:
        done = project.oomwise(*arguments, capture_output=False, stdout=full, stderr=subprocess.PIPE)

    assert (done.returncode, done.stderr) == (
        2,
        "oomwise: cannot write (No space left on device): free some disk space\n",
    )


@pytest.mark.needs(torch="2.7")
@pytest.mark.parametrize("blocks", [0, 8])
@pytest.mark.variant(after=1)
def test_fit_with_no_room_gives_one_line(project, blocks):
    project.write("import torch\nkept = [torch.ones(9).cuda() for _ in range(999)]")
    done = project.call([shutil.which("sh"), "-c", f'ulimit -f {blocks}; exec "$@"', "sh", *OOMWISE, "fit", "train.py"])

    *warning, line = done.stderr.splitlines()
    assert done.returncode == 2 and "free some" in line and all("warning: " in one for one in warning)
