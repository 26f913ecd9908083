"""Runs one call in a trial's process, and reports to the parent."""

import contextlib
import importlib
import io
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from oomwise._base.errors import OomwiseError
from oomwise._base.import_hooks import when_imported
from oomwise._base.oom_messages import oom_behind, oom_of
from oomwise._torch import random_state
from oomwise.cures.trials import inheritance, libraries, messages
from oomwise.cures.trials.remote import Visitors

LAUNCH_ID = "trial"


class Child:
    """`captured` names the streams that the parent has replaced, as a notebook does."""

    def __init__(self, connection: Connection, folder: str, captured: list[str]) -> None:
        self._connection, self._folder = connection, folder
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._probe: Any = None
        self._inherited = set(sys.modules)
        self.visitors = Visitors(self._ask)
        with contextlib.suppress(OSError):  # so that the kernel kills the trial, and not the study
            Path("/proc/self/oom_score_adj").write_text("1000")
        for name in captured:
            inheritance.redirect_handlers(getattr(sys, name), forwarded := _Forwarded(name, self))
            setattr(sys, name, forwarded)

    def send(self, *message: object) -> bool:
        """A DataLoader worker that was forked from here must not write into the middle of a message."""
        if os.getpid() == self._pid:
            data = messages.dumps(message, self.visitors.number_of, going_home=True)
            with self._lock:
                self._connection.send_bytes(data)
        return os.getpid() == self._pid

    def _ask(self, *question: object) -> tuple[str, Any]:
        with self._lock:
            if not self.send("ask", *question):
                raise OomwiseError("a trial cannot be used in a process that the objective starts: pass values to it")
            kind, value = messages.loads(self._connection.recv_bytes(), self.visitors.object_of)
        if kind == "error":
            raise value
        return kind, value

    def run(self, prepare: Callable[[], Callable[[], object]]) -> None:
        error = None
        try:
            call = prepare()
            messages.classes_from_parent.update(map(id, messages.all_classes()))
            when_imported("torch", self._watch)
            result = call()
        except BaseException as raised:
            error = raised
        is_oom = self._stop_watching(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if error is None:
            self._finish("result", result, "", f"the result, a {type(result).__name__},")
        else:
            text = messages.describe(error)
            self._finish("oom" if is_oom else "error", messages.portable(error), text, repr(error))

    def _finish(self, kind: str, value: object, traceback_text: str, description: str) -> None:
        aftermath = random_state.read(), [name for name in libraries.imported() if name not in self._inherited]
        try:
            self.send(kind, value, traceback_text, *aftermath)
        except Exception as error:
            failure = OomwiseError(f"{description} cannot leave the trial's process ({error}): return plain values")
            self.send("oom" if kind == "oom" else "error", (failure,), traceback_text, *aftermath)

    def _watch(self, _: object) -> None:
        events = importlib.import_module("oomwise.probe.events")
        importlib.import_module("oomwise.probe.hooks").install()
        self._probe = events.Probe(self._folder, LAUNCH_ID, trace=False, to_loggers=False)
        events.state.probes = [*events.state.probes, self._probe]

    def _stop_watching(self, error: BaseException | None) -> bool:
        """Returns whether memory ran out. To a recording of the whole job, a failed trial is not its end."""
        if self._probe is not None:
            from oomwise.probe import events

            for probe in events.state.probes:
                events.close(probe, error if probe is self._probe else None)
        # A trial that has caught its OOM and raised something else, such as TrialPruned, has dealt with it.
        find = oom_behind if isinstance(error, RuntimeError) else oom_of
        return error is not None and find(error) is not None


class _Forwarded(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, child: Child) -> None:
        self._name, self._child = name, child

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2

    def write(self, text: str) -> int:
        if not self._child.send("output", self._name, text):
            os.write(self.fileno(), text.encode(errors="backslashreplace"))
        return len(text)
