"""A user's machine in small, on which a trial run starts under a chosen guard."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest
from harness import can_unshare

import oomwise
from oomwise.supervise.trial_run import landlock

ORDINARY_ID, TEAM_ID = 54321, 54322  # they need no account
IMPORT_PATH = os.pathsep.join(str(Path(module.__file__).parents[1]) for module in (oomwise, psutil))
# Stands in for `fit` and `fix`. A weaker guard than the system's best has to be forced.
CALLER = """
import json, sys
from pathlib import Path
from oomwise.supervise.trial_run import Access, guard_warnings, running, trial_run
mechanism, command, kept, replaced, may_use_network = json.loads(sys.argv[1])
if mechanism == "overlay in RAM":
    running.place_on_disk = lambda: None
elif mechanism != "overlay":
    running.best_guard = lambda: running.FileGuard(mechanism)
print(guard_warnings(False), file=sys.stderr)
access = Access(may_use_network)
replaced = {Path(path): text.encode() for path, text in replaced.items()}
def show(written):
    starts = [(path.name, file and file.read_text("latin-1")[:9]) for path, file in written.items()]
    print(sorted(starts, key=str), file=sys.stderr)
options = {"stdout": None, "stderr": None, "kept": [Path(kept)], "replaced": replaced, "on_written": show}
with trial_run(command, {}, access=access, **options) as process:
    code = process.wait()
Path(kept, "access.json").write_text(json.dumps(vars(access)))
sys.exit(code)
"""
ATTEMPT = """
import errno, json, os, subprocess, sys
from pathlib import Path
def attempt(write):
    try:
        write()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "done"
"""


def identity(is_ordinary):
    return {"user": ORDINARY_ID, "group": ORDINARY_ID, "extra_groups": [TEAM_ID]} if is_ordinary else {}


@functools.cache
def python_for(is_ordinary):
    """An interpreter with which that user can import oomwise, or None."""
    for python in (sys.executable, "/usr/bin/python3"):
        command, variables = [python, "-B", "-c", "import oomwise.supervise.trial_run"], {"PYTHONPATH": IMPORT_PATH}
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run(command, cwd="/", env=variables, capture_output=True, check=True, **identity(is_ordinary))
            return python
    return None


@functools.cache
def can_overlay(is_ordinary):
    """Asks the system's own tools, so that a fault in the guard fails the tests and does not skip them."""
    script = 'mount -t tmpfs none /mnt && cd /mnt && mkdir l u w && mount -t overlay -o "$0" none l'
    user = ["--map-root-user"] if is_ordinary or os.geteuid() else []
    command = ["unshare", "--mount", *user, "sh", "-c", script, "lowerdir=l,upperdir=u,workdir=w,userxattr"]
    with contextlib.suppress(OSError):
        return subprocess.run(command, cwd="/", capture_output=True, **identity(is_ordinary)).returncode == 0
    return False


class Machine:
    """A user's project, home, and a folder of data, with a place for scratch files beside them."""

    def __init__(self, top, mechanism, is_ordinary):
        self.top, self.mechanism, self.is_ordinary = top, mechanism, is_ordinary
        self.python, self.working_folder = python_for(is_ordinary), top / "my, project"
        self.project, self.data, self.home = self.working_folder, top / "data", top / "home"
        self.kept, self.scratch = top / "kept", top / "tmp"
        top.chmod(0o755)
        for folder in (self.project, self.data, self.home, self.kept, self.scratch):
            self.make(folder)

    def make(self, path, content=None):
        """Makes a file of the user's, or with no content a folder."""
        if not path.parent.exists():
            self.make(path.parent)
        path.mkdir() if content is None else path.write_text(textwrap.dedent(content))
        if self.is_ordinary:
            os.chown(path, ORDINARY_ID, ORDINARY_ID)
        return path

    def files(self):
        paths = [*self.project.rglob("*"), *self.data.rglob("*")]
        return {path: (path.is_file() and path.read_bytes(), path.lstat().st_mtime_ns) for path in paths}

    def start(self, *arguments, replaced=None, under=(), command=None, env=None, may_use_network=False):
        command = list(map(str, command or [self.python, *arguments]))
        request = [
            self.mechanism,
            command,
            str(self.kept),
            {str(path): text for path, text in (replaced or {}).items()},
            may_use_network,
        ]
        variables = {"PATH": os.defpath, "PYTHONPATH": IMPORT_PATH, "HOME": self.home, "TMPDIR": self.scratch}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        if under and self.is_ordinary:
            under = [*under, "setpriv", f"--reuid={ORDINARY_ID}", f"--regid={ORDINARY_ID}", "--clear-groups"]
        caller = [*under, self.python, "-B", "-c", CALLER, json.dumps(request)]
        user = identity(self.is_ordinary and not under)
        return subprocess.Popen(caller, cwd=self.working_folder, env=variables | (env or {}), **options, **user)

    def run(self, *arguments, **options):
        """Returns the JSON that the command prints, having checked that it left no trace."""
        before, caller = self.files(), self.start(*arguments, **options)
        output, self.stderr = caller.communicate(timeout=120)
        assert caller.returncode == 0, self.stderr
        assert self.files() == before and not os.listdir(self.scratch)
        assert self.stderr.startswith("[]\n") == ("overlay" in self.mechanism)
        return json.loads(output)

    @property
    def access(self):
        return json.loads((self.kept / "access.json").read_text())

    def run_source(self, source, **options):
        return self.run(self.make(self.project / "train.py", ATTEMPT + textwrap.dedent(source)), **options)


@contextlib.contextmanager
def machine_with(guard):
    mechanism, _, user = guard.partition(" as ")
    is_ordinary = user == "ordinary"
    if is_ordinary and (os.geteuid() or not python_for(True)):
        pytest.skip("needs root, and an interpreter that another user may run")
    if ("overlay" in mechanism and not can_overlay(is_ordinary)) or (
        mechanism == "landlock" and not landlock.version()
    ):
        pytest.skip(f"the system allows no {mechanism}")
    with tempfile.TemporaryDirectory() as top:  # pytest's own folders are closed to other users
        yield Machine(Path(top).resolve(), mechanism, is_ordinary)


def under(*guards):
    return pytest.mark.parametrize("machine", guards, indirect=True)


OVERLAYS = ("overlay", "overlay as ordinary")
GUARDS = (*OVERLAYS, "landlock as ordinary", "landlock", "none")
needs_mounts = pytest.mark.skipif(not can_unshare(), reason="needs to make mounts")


def with_mounts(script, *arguments):
    return ["unshare", "--mount", "sh", "-ec", script + '; exec "$@"', *map(str, arguments or ["sh"])]
