"""A fresh interpreter that imports the libraries once, and forks a trial whenever it is asked.

It serves a parent that cannot fork, having used a GPU. Unlike multiprocessing's, it never imports the user's script.
"""

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe, connection, reduction
from typing import Any, NamedTuple

from oomwise._torch import random_state
from oomwise.cures.trials import forking, inheritance, libraries, messages
from oomwise.cures.trials.child import Child

_START = "import sys; sys.path[:] = sys.argv[2:]; from {0} import serve; serve(int(sys.argv[1]))"


class Order(NamedTuple):
    folder: str
    captured: list[str]
    call: bytes
    random: dict[str, Any]
    environment: dict[str, str]
    working_folder: str
    path: list[str]
    arguments: list[str]
    modules: list[str]
    settings: dict[str, Any]


def order_for(folder: str, captured: list[str], call: bytes) -> Order:
    modules = [*libraries.imported(), *libraries.used_by_trials]
    process = dict(os.environ), os.getcwd(), sys.path, sys.argv
    return Order(folder, captured, call, random_state.read(), *process, modules, inheritance.read_settings())


class Template:
    """The parent's handle on one, which runs one trial at a time. It has the methods of that trial's process."""

    def __init__(self) -> None:
        self._control, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _START.format(__name__), str(theirs.fileno()), *sys.path]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        self._owner = os.getpid()
        self.pid = self._process.pid
        self.exitcode: int | None = None

    @staticmethod
    def take() -> "Template":
        while _idle:
            with contextlib.suppress(IndexError):
                template = _idle.pop()
                if template._owner == os.getpid() and template._process.poll() is None:
                    return template
        return Template()

    def start(self, order: Order, channel: connection.Connection) -> None:
        self.exitcode = None
        try:
            self._control.send(order)
            reduction.send_handle(self._control, channel.fileno(), self._process.pid)
            self.pid = self._control.recv()
        except (EOFError, OSError):
            self.exitcode = self._process.wait()
        except BaseException:
            self.end()
            raise

    def is_alive(self) -> bool:
        if self.exitcode is None and self._control.poll():
            self.join()
        return self.exitcode is None

    def join(self) -> None:
        if self.exitcode is None:
            try:
                self.exitcode = self._control.recv()
            except (EOFError, OSError):
                self.exitcode = self._process.wait()

    def close(self) -> None:
        _idle.append(self)

    def end(self) -> None:
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()


_idle: list[Template] = []


@atexit.register
def _end_idle() -> None:
    for template in _idle:
        template.end()


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    control = connection.Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            order = control.recv()
            channel = connection.Connection(reduction.recv_handle(control))
            libraries.preload(order.modules)
            task = functools.partial(_run, order, channel)
            if not forking.can_use_devices_after_fork(opens_nvml=True):
                control.send(os.getpid())
                task()
                forking.leave(0)
            trial = forking.fork(task)
            channel.close()
            del order, task
            control.send(trial.pid)
            while trial.is_alive():
                if control in connection.wait([control, trial.sentinel], timeout=0.2):  # the parent has died
                    forking.leave(1)
            control.send(trial.exitcode)


def _run(order: Order, channel: connection.Connection) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(order.environment)
    os.chdir(order.working_folder)
    sys.path[:], sys.argv[:] = order.path, order.arguments
    child = Child(channel, order.folder, order.captured)

    def prepare() -> Callable[[], object]:
        call: Callable[[], object] = messages.loads(order.call, child.visitors.object_of)
        inheritance.apply_settings(order.settings, child.send)
        random_state.restore(order.random, is_new_process=True)
        return call

    child.run(prepare)
