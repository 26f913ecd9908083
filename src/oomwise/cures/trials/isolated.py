"""`oomwise.isolated`"""

import contextlib
import functools
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing import Pipe, current_process
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, TypeVar

import psutil

from oomwise._base.errors import OomwiseError
from oomwise._torch import random_state
from oomwise.cures.trials import forking, inheritance, libraries, messages, template
from oomwise.cures.trials.child import Child
from oomwise.cures.trials.remote import Residents
from oomwise.cures.trials.verdict import Witness
from oomwise.supervise.cgroups import find_cgroup
from oomwise.supervise.killers import Killers

P = ParamSpec("P")
R = TypeVar("R")
_POLL_S = 0.05
# Another thread's child must not inherit this one's end of the pipe.
_starting = threading.Lock()


def isolated(function: Callable[P, R], *, fresh: bool | None = None) -> Callable[P, R]:
    """Run each call of `function` in a process of its own, so that whatever it leaks ends with it.

    Results, exceptions, output and the global random state come back, and Optuna's trials work as before. Other side
    effects, such as appending to a list, do not. A call that runs out of memory raises `TrialOutOfMemory`.

    The process is a fork of this one, or with `fresh` a new interpreter that gets the function pickled. By default it
    is fresh where a fork could not use the GPU.
    """
    if not callable(function):
        raise OomwiseError(f"isolated() got a {type(function).__name__}: pass the function, without calling it")
    if os.name != "posix":
        raise OomwiseError("isolated() needs Linux or macOS: on Windows, run it under WSL")

    @functools.wraps(function)
    def call_in_a_process(*args: P.args, **kwargs: P.kwargs) -> R:
        # multiprocessing does not let a pool's worker fork.
        cannot_fork = current_process().daemon or forking.would_hang_after_fork()
        is_fresh = cannot_fork or (not forking.can_use_devices_after_fork() if fresh is None else fresh)
        with tempfile.TemporaryDirectory(prefix="oomwise-trial-") as folder:
            result: R = _Trial(functools.partial(function, *args, **kwargs), folder).run(is_fresh)
            return result

    return call_in_a_process


class _Trial:
    def __init__(self, call: "functools.partial[Any]", folder: str) -> None:
        self._call, self._folder = call, folder
        self._residents, self._witness = Residents(), Witness(folder)
        self._captured = [
            name for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")
        ]

    def run(self, is_fresh: bool) -> Any:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        with Killers(find_cgroup()) as killers:
            ours, process = self._start_fresh() if is_fresh else self._start_forked()
            try:
                ending = self._follow(ours, process)
            except BaseException:
                _kill_tree(process.pid)
                raise
            finally:
                process.join()
                ours.close()
                pid, exit_code = process.pid, process.exitcode
                process.close()
            if ending is None:
                raise self._explain_silence(exit_code, pid, killers)
        kind, value, traceback_text, state, modules = ending
        if is_fresh:
            libraries.used_by_trials.update(dict.fromkeys(modules))
        else:  # not a library that the parent has left alone: the trial may set its options first
            libraries.preload([name for name in modules if name.partition(".")[0] in sys.modules])
        random_state.restore(state, is_new_process=False)
        if kind == "result":
            return value
        error = messages.rebuilt(value, traceback_text)
        if kind == "oom":
            raise self._witness.out_of_memory(str(error).partition("\n")[0]) from error
        raise error

    def _start_forked(self) -> tuple[Connection, Any]:
        libraries.preload([])
        self._residents.find_all([*self._call.args, *self._call.keywords.values()])
        state, belongings = random_state.read(), inheritance.Belongings()
        belongings.flush()

        def run_child() -> None:
            _starting.release()
            ours.close()
            child = Child(theirs, self._folder, self._captured)
            child.visitors.adopt(self._residents)
            random_state.restore(state, is_new_process=False)  # Python reseeds its own in a fork
            belongings.restart_pools()
            child.run(lambda: self._call)
            belongings.flush()

        with _starting:
            ours, theirs = Pipe()
            with theirs:
                return ours, forking.fork(run_child)

    def _start_fresh(self) -> tuple[Connection, Any]:
        try:
            call = messages.dumps(self._call, self._residents.number_of, going_home=False)
        except Exception as error:
            raise OomwiseError(
                f"the function cannot be sent to a fresh process ({error}): make that object inside the function"
            ) from error
        (ours, theirs), process = Pipe(), template.Template.take()
        with theirs:
            process.start(template.order_for(self._folder, self._captured, call), theirs)
        return ours, process

    def _follow(self, connection: Connection, process: Any) -> tuple[Any, ...] | None:
        """Serves the trial until its last message. None if it ended without one."""
        while True:
            self._witness.look_at(process.pid)
            # Its workers hold the pipe open, so its end must be asked for.
            if not connection.poll(_POLL_S):
                if process.is_alive() or connection.poll():
                    continue
                return None
            try:
                data = connection.recv_bytes()
            except (EOFError, OSError):
                return None
            kind, *content = message = messages.loads(data, self._residents.object_of)
            if kind == "output":
                getattr(sys, content[0]).write(content[1])
            elif kind == "log":
                logging.root.handle(logging.makeLogRecord(content[0]))
            elif kind == "ask":
                with contextlib.suppress(ConnectionError):
                    connection.send_bytes(self._answer(*content))
            else:
                return tuple(message)

    def _answer(self, *question: Any) -> bytes:
        try:
            return messages.dumps(self._residents.answer(*question), self._residents.number_of, going_home=False)
        except Exception as error:
            return messages.dumps(("error", error), self._residents.number_of, going_home=False)

    def _explain_silence(self, exit_code: int, pid: int, killers: Killers) -> Exception:
        if exit_code >= 0:
            return OomwiseError(f"the trial's process exited with code {exit_code} and no result: see its output")
        name = signal.Signals(-exit_code).name
        if name in ("SIGKILL", "SIGTERM"):  # earlyoom sends SIGTERM first
            return self._witness.killed(name, killers.identify(name, [pid], None))
        return OomwiseError(f"the trial's process crashed with {name}: call the function directly to debug it")


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.kill()
