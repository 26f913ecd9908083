"""The code that runs in a trial's process: makes the call, records it, and sends the outcome to the parent."""

import contextlib
import io
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from oomwise._base.errors import OomwiseError
from oomwise._base.import_hooks import when_imported
from oomwise._base.oom_messages import oom_behind, oom_of
from oomwise._torch import random_state
from oomwise.cures.trials import device_random_state, forking, serialization
from oomwise.cures.trials.optuna_proxy import ProxyClient, Reply

LAUNCH_ID = "trial"


class TrialChild:
    """Sends the parent "output", "log" and "request" messages, and last of all a "result", an "error" or an "oom".

    `captured_streams` names those of stdout and stderr that the parent has replaced, as a notebook does.
    """

    def __init__(self, connection: Connection, folder: str, captured_streams: list[str]) -> None:
        self._connection, self._folder = connection, folder
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._probe: Any = None
        self._inherited_modules = set(sys.modules)
        self.proxies = ProxyClient(self._request)
        with contextlib.suppress(OSError):  # so that the kernel kills the trial, and not the study
            Path("/proc/self/oom_score_adj").write_text("1000")
        for name in captured_streams:
            _replace_stream(name, _ForwardedStream(name, self))

    def send(self, *message: object) -> bool:
        """Returns False in a process forked from this one, such as a DataLoader worker: it would garble the pipe."""
        if os.getpid() != self._pid:
            return False
        data = serialization.dumps(message, self.proxies.proxy_id, to_parent=True)
        with self._lock:
            self._connection.send_bytes(data)
        return True

    def _request(self, *request: object) -> Reply:
        with self._lock:
            if not self.send("request", *request):
                raise OomwiseError(
                    "an Optuna trial cannot be used in a process that the objective starts: pass it plain values"
                )
            kind, value = serialization.loads(self._connection.recv_bytes(), self.proxies.resolve)
        if kind == "error":
            raise value
        return kind, value

    def run(self, prepare: Callable[[], Callable[[], object]]) -> None:
        """Makes the call that `prepare` returns, and reports an exception from either as the trial's."""
        error = None
        try:
            call = prepare()
            serialization.parent_class_ids.update(serialization.all_classes())
            when_imported("torch", self._start_recording)
            result = call()
        except BaseException as raised:
            error = raised
        self._stop_recording(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if error is None:
            self._finish("result", result, "", f"the returned {type(result).__name__}")
        else:
            # A trial that has caught its OOM and raised something else, such as TrialPruned, has dealt with it.
            oom = oom_behind(error) if isinstance(error, RuntimeError) else oom_of(error)
            self._finish("oom" if oom else "error", error, "".join(traceback.format_exception(error)), repr(error))

    def _finish(self, kind: str, value: object, traceback_text: str, description: str) -> None:
        new_modules = [name for name in forking.slow_modules() if name not in self._inherited_modules]
        details = traceback_text, random_state.read(), device_random_state.read(), new_modules
        try:
            self.send(kind, value, *details)
        except Exception as error:
            failure = OomwiseError(f"{description} cannot leave the trial's process ({error}): use picklable values")
            self.send("oom" if kind == "oom" else "error", failure, *details)

    def _start_recording(self, _: object) -> None:
        from oomwise.probe import events, hooks

        hooks.install()
        self._probe = events.Probe(self._folder, LAUNCH_ID, trace=False, to_loggers=False)
        events.state.probes = [*events.state.probes, self._probe]

    def _stop_recording(self, error: BaseException | None) -> None:
        """Only the trial's own recording gets the error. For a recording of the whole job, this is not the end."""
        if self._probe is not None:
            from oomwise.probe import events

            for probe in events.state.probes:
                events.close(probe, error if probe is self._probe else None)


def _replace_stream(name: str, new: Any) -> None:
    """Replaces `sys.stdout` or `sys.stderr`, also in the logging handlers that write to it."""
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") is getattr(sys, name):
                handler.stream = new
    setattr(sys, name, new)


class _ForwardedStream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, child: TrialChild) -> None:
        self._name, self._child = name, child

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2

    def write(self, text: str) -> int:
        if not self._child.send("output", self._name, text):
            os.write(self.fileno(), text.encode(errors="backslashreplace"))
        return len(text)
