"""Chooses the strongest guard that the system allows, and starts the command under it."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import psutil

from oomwise._base.errors import NO_ROOM, OomwiseError
from oomwise._base.job_environment import python_path
from oomwise.supervise.trial_run import landlock, launcher
from oomwise.supervise.trial_run.processes import kill_users_of, marker_variable
from oomwise.supervise.trial_run.project_copy import ProjectCopy
from oomwise.supervise.trial_run.scratch import command_calling, place_on_disk, scratch_folder
from oomwise.supervise.trial_run.surroundings import CACHE_VARIABLES, NOTHING_PUBLISHED, model_caches, named_paths
from oomwise.supervise.trial_run.written import written_files

_Output = int | IO[Any] | None


class FileGuard(NamedTuple):
    mechanism: Literal["overlay", "landlock", "none"]
    is_in_ram: bool = False


def guard_warning() -> str | None:
    """Returns None where the overlay works, and otherwise what is forbidden or unguarded, to print before the run."""
    mechanism = best_guard().mechanism
    if mechanism == "overlay":
        return None
    copy = "so the script runs in a copy of this folder, where files over 1 MiB and large folders are links"
    if mechanism == "none":
        return (
            f"warning: this system cannot guard your files, {copy}. "
            "What it writes through those links or outside this folder changes your real files"
        )
    truncate = "truncate(), " if landlock.version() < landlock.FIRST_VERSION_WITH_TRUNCATE else ""
    return (
        f"warning: an overlay is not allowed here, {copy}. A write through those links or outside this folder "
        f"fails with PermissionError. Only {truncate}/dev/shm, the caches of models, "
        "and files' permissions and times are unguarded"
    )


@contextlib.contextmanager
def trial_run(
    command: list[str],
    variables: Mapping[str, str],
    *,
    stdout: _Output,
    stderr: _Output,
    kept: Sequence[Path],
    replaced: Mapping[Path, bytes] = {},
    on_written: Callable[[dict[Path, Path | None]], object] | None = None,
) -> Iterator[psutil.Popen]:
    """Starts the command so that it sees its own writes, and the user's files stay as they are.

    `variables` are added to this process's. Writes under the folders in `kept` are real. The command sees the content
    in `replaced` in place of those files. Leaving the block kills all its processes, and removes all that it wrote.
    Before that, `on_written` gets each path that it wrote, with a file of that content, or None if it removed it.
    """
    guard = best_guard()
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        environment = {**os.environ, **variables, **NOTHING_PUBLISHED, marker_variable(scratch): "1"}
        environment["PYTHONPATH"] = python_path(environment)
        for folder in kept:
            folder.mkdir(parents=True, exist_ok=True)
        writable, caches = [folder.resolve() for folder in kept], model_caches(environment)
        replacements, working_folder = _write_replacements(scratch, replaced), None
        if guard.mechanism != "overlay":
            command, working_folder = _move_into_copy(scratch, command, environment, writable + caches, replacements)
            writable.append(scratch)
        if guard.mechanism == "landlock":
            environment |= {name: str(scratch / name.lower()) for name in CACHE_VARIABLES}
        launch = launcher.Launch(
            command,
            str(scratch),
            *guard,
            writable=list(map(str, writable)),
            replacements={str(path): str(file) for path, file in replacements.items()},
            named=list(map(str, named_paths(command, environment))),
            parent_pid=os.getpid(),
            caches=list(map(str, caches)),
        )
        try:
            process, layers = stack.enter_context(
                _started(launch, env=environment, cwd=working_folder, stdout=stdout, stderr=stderr)
            )
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            way_out = "check that it is executable on this machine"
            raise OomwiseError(f"cannot start a trial run of {command[0]} ({error.strerror}): {way_out}") from error
        yield process
        if on_written:
            kill_users_of(scratch, process)
            on_written(written_files(scratch, layers, [*replacements, *caches]))


@functools.cache
def best_guard() -> FileGuard:
    """Tries the overlay out, since kernels, containers, security modules and filesystems can each refuse it."""
    if sys.platform == "linux":
        for is_in_ram in (False, True) if place_on_disk() else (True,):
            if _works(guard := FileGuard("overlay", is_in_ram)):
                return guard
    return FileGuard("landlock" if landlock.version() else "none")


def _works(guard: FileGuard) -> bool:
    with scratch_folder() as scratch:
        launch = launcher.Launch([], str(scratch), *guard, [], {}, [], os.getpid())
        try:
            with _started(launch, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as (process, _):
                return process.wait() == 0
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            return False


@contextlib.contextmanager
def _started(launch: launcher.Launch, **options: Any) -> Iterator[tuple[psutil.Popen, Path | None]]:
    """Yields the process once it has become the command, and its layers. Its own session keeps signals from it."""
    options |= {"stdin": subprocess.DEVNULL, "start_new_session": True}
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            plan = stack.enter_context(open(os.memfd_create("plan"), "w+b"))  # arguments may hold secrets
            plan.write(json.dumps(launch).encode())
            plan.seek(0)
            failure, theirs = map(stack.enter_context, socket.socketpair())
            with theirs:
                command = command_calling(launcher.main, str(plan.fileno()), str(theirs.fileno()))
                process = psutil.Popen(command, pass_fds=(plan.fileno(), theirs.fileno()), **options)
        else:
            process, failure = psutil.Popen(launch.command, **options), None
        stack.enter_context(process)
        try:
            problem, layers = b"", None
            while failure and (received := socket.recv_fds(failure, 4096, 1))[0]:
                problem += received[0]
                for descriptor in received[1]:
                    stack.callback(os.close, descriptor)
                    layers = Path(f"/proc/self/fd/{descriptor}")
            if problem.strip():
                raise OSError(*json.loads(problem))
            yield process, layers
        finally:
            kill_users_of(Path(launch.scratch), process)


def _write_replacements(scratch: Path, replaced: Mapping[Path, bytes]) -> dict[Path, Path]:
    """Returns the scratch file that stands in for each replaced one."""
    replacements = {}
    for number, (path, content) in enumerate(replaced.items()):
        file = replacements[path.resolve()] = scratch / f"replacement-{number}"
        file.write_bytes(content)
        if path.exists():
            shutil.copymode(path, file)
            # Python trusts bytecode whose source has the same size and the same time, in whole seconds.
            os.utime(file, (later_s := max(file.stat().st_mtime, path.stat().st_mtime + 2), later_s))
    return replacements


def _move_into_copy(
    scratch: Path, command: list[str], environment: dict[str, str], kept: list[Path], replacements: dict[Path, Path]
) -> tuple[list[str], Path]:
    """Copies the project and points `environment` at it. Returns the command and the working folder for the copy."""
    scripts = [Path(word).resolve() for word in command if word.endswith(".py") and os.path.isfile(word)]
    try:
        copy = ProjectCopy(scratch, [Path.cwd(), *(script.parent for script in scripts)], kept)
        copy.replace(replacements)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        way_out = "turn on Developer Mode, which allows links" if sys.platform == "win32" else "run it in another"
        raise OomwiseError(f"cannot copy this folder for a trial run ({error.strerror}): {way_out}") from error
    # An editable install names the real folder, so the copy has to come before it.
    installed = [name for name in sys.path[1:] if os.path.isabs(name) and Path(name).is_relative_to(Path.cwd())]
    folders = [copy.map_import_folder(name) for name in environment["PYTHONPATH"].split(os.pathsep)]
    folders += [mapped for name in installed if (mapped := copy.map_import_folder(name)) != name]
    working_folder, temporary = copy.inside(Path.cwd()), scratch / "tmp"
    temporary.mkdir()
    environment |= {"PYTHONPATH": os.pathsep.join(folders), "PWD": str(working_folder), "TMPDIR": str(temporary)}
    return list(map(copy.map_word, command)), working_folder
