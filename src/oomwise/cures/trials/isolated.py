"""`oomwise.isolated`, and the parent's side of each call: it starts the process, serves it, and takes the outcome."""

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
from oomwise.cures.trials import device_random_state, fork_server, forking, serialization
from oomwise.cures.trials.child import TrialChild
from oomwise.cures.trials.optuna_proxy import ProxyServer
from oomwise.cures.trials.out_of_memory import TrialMonitor
from oomwise.supervise.cgroups import find_cgroup
from oomwise.supervise.kill_reasons import KillDetector

P = ParamSpec("P")
R = TypeVar("R")
_POLL_S = 0.05
# Held while forking, so that no child inherits another one's end of its pipe, or a lock that another thread holds.
_fork_lock = threading.Lock()


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a trial's process. Its text is the traceback there."""


def isolated(function: Callable[P, R], *, fresh: bool | None = None) -> Callable[P, R]:
    """Run each call of `function` in a process of its own, so that whatever it leaks ends with it.

    Results, exceptions, output and the global random state come back, and Optuna's trials work as before. Other side
    effects, such as appending to a list, are lost. A call that runs out of memory raises `TrialOutOfMemory`.

    The process is a fork of this one. With `fresh=True` it comes from a new interpreter, and the function is pickled.
    That is also the default where a forked process could not use the GPU.
    """
    if not callable(function):
        raise OomwiseError(f"isolated() needs a function, not {type(function).__name__}: pass it without calling it")
    if os.name != "posix":
        raise OomwiseError("isolated() needs Linux or macOS: on Windows, run it under WSL")

    @functools.wraps(function)
    def call_in_a_process(*args: P.args, **kwargs: P.kwargs) -> R:
        # multiprocessing does not let a daemon, such as a pool's worker, fork.
        cannot_fork = current_process().daemon or forking.would_hang_after_fork()
        is_fresh = cannot_fork or (not forking.can_use_devices_after_fork() if fresh is None else fresh)
        with tempfile.TemporaryDirectory(prefix="oomwise-trial-") as folder:
            result: R = _IsolatedCall(functools.partial(function, *args, **kwargs), folder).run(is_fresh)
            return result

    return call_in_a_process


class _IsolatedCall:
    def __init__(self, call: "functools.partial[Any]", folder: str) -> None:
        self._call, self._folder = call, folder
        self._proxies, self._monitor = ProxyServer(), TrialMonitor(folder)
        self._captured = [one for one in ("stdout", "stderr") if getattr(sys, one) is not getattr(sys, f"__{one}__")]

    def run(self, is_fresh: bool) -> Any:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        with KillDetector(find_cgroup()) as kills:
            connection, process = self._start_fresh() if is_fresh else self._start_forked()
            try:
                outcome = self._serve(connection, process)
            except BaseException:
                _kill_tree(process.pid)
                raise
            finally:
                process.join()
                connection.close()
                pid, exit_code = process.pid, process.exitcode
                process.close()
            if outcome is None:
                raise self._explain_exit(exit_code, pid, kills)
        kind, value, traceback_text, state, device_state, new_modules = outcome
        with _fork_lock:
            if is_fresh:
                fork_server.trial_modules.update(dict.fromkeys(new_modules))
            else:  # only parts of libraries that the parent has imported: a trial may set another's options first
                forking.preload([name for name in new_modules if name.partition(".")[0] in sys.modules])
            random_state.restore(state, is_new_process=False)
            device_random_state.restore(device_state)
        if kind == "result":
            return value
        value.__cause__ = RemoteTraceback(f"\n{traceback_text.rstrip()}")
        if kind == "oom":
            raise self._monitor.explain_oom(value) from value
        raise value

    def _start_forked(self) -> tuple[Connection, Any]:
        self._proxies.register_all([*self._call.args, *self._call.keywords.values()])
        state, device_state, resources = random_state.read(), device_random_state.read(), forking.InheritedResources()
        resources.flush_files()

        def run_child() -> None:
            _fork_lock.release()
            ours.close()
            child = TrialChild(theirs, self._folder, self._captured)
            child.proxies.convert_inherited(self._proxies)
            random_state.restore(state, is_new_process=False)  # Python reseeds `random` in a forked child
            device_random_state.restore(device_state)
            resources.reset_pools()
            child.run(lambda: self._call)
            resources.flush_files()

        with _fork_lock:
            forking.preload()
            ours, theirs = Pipe()
            with theirs:
                return ours, forking.fork(run_child)

    def _start_fresh(self) -> tuple[Connection, Any]:
        try:
            call = serialization.dumps(self._call, self._proxies.proxy_id)
        except Exception as error:
            raise OomwiseError(
                f"the function cannot be pickled for a new process ({error}): create that object inside the function"
            ) from error
        (ours, theirs), server = Pipe(), fork_server.ForkServer.acquire()
        with theirs:
            server.start(fork_server.TrialRequest(call, self._folder, self._captured), theirs)
        return ours, server

    def _serve(self, connection: Connection, process: Any) -> tuple[Any, ...] | None:
        """Handles the child's messages, and returns its last one. Returns None if it ended without sending that."""
        while True:
            self._monitor.sample(process.pid)
            # Its DataLoader workers may hold the pipe open, so its death does not always show as the pipe's end.
            if not connection.poll(_POLL_S):
                if process.is_alive() or connection.poll():
                    continue
                return None
            try:
                data = connection.recv_bytes()
            except (EOFError, OSError):
                return None
            kind, *content = serialization.loads(data, self._proxies.resolve)
            if kind == "output":
                getattr(sys, content[0]).write(content[1])
            elif kind == "log":
                logging.root.handle(logging.makeLogRecord(content[0]))
            elif kind == "request":
                with contextlib.suppress(ConnectionError):
                    connection.send_bytes(self._reply(*content))
            else:
                return kind, *content

    def _reply(self, *request: Any) -> bytes:
        try:
            return serialization.dumps(self._proxies.reply(*request), self._proxies.proxy_id)
        except Exception as error:
            return serialization.dumps(("error", error), self._proxies.proxy_id)

    def _explain_exit(self, exit_code: int, pid: int, kills: KillDetector) -> Exception:
        if exit_code >= 0:
            return OomwiseError(f"the trial's process exited with code {exit_code} and no result: see its output")
        name = signal.Signals(-exit_code).name
        if name in ("SIGKILL", "SIGTERM"):  # earlyoom sends SIGTERM first
            return self._monitor.explain_kill(name, kills.identify(name, [pid], None))
        return OomwiseError(f"the trial's process crashed with {name}: to debug it, run without isolated()")


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.kill()
