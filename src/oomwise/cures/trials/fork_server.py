"""A fresh interpreter that imports the libraries once, and forks each trial for a parent that cannot fork.

Unlike multiprocessing's fork server, it never imports the user's script.
"""

import atexit
import contextlib
import functools
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe, connection, reduction
from typing import Any

from oomwise._torch import random_state
from oomwise.cures.trials import device_random_state, forking, serialization
from oomwise.cures.trials.child import TrialChild

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_TORCH_SETTINGS = (
    ("get_default_dtype", "set_default_dtype"),
    ("get_num_threads", "set_num_threads"),
    ("get_float32_matmul_precision", "set_float32_matmul_precision"),
    ("is_grad_enabled", "set_grad_enabled"),
)
_CUDNN_FLAGS = ("benchmark", "deterministic", "enabled", "allow_tf32")
# The slow modules that earlier trials imported, in order.
trial_modules: dict[str, None] = {}


class TrialRequest:
    """A pickled call, and the state of the parent that its process would have inherited from a fork."""

    def __init__(self, call: bytes, folder: str, captured_streams: list[str]) -> None:
        self._call, self._folder, self._captured_streams = call, folder, captured_streams
        self.modules = [*forking.slow_modules(), *trial_modules]
        self._environment, self._cwd, self._path, self._argv = dict(os.environ), os.getcwd(), sys.path, sys.argv
        self._log_level = logging.root.level if logging.root.handlers else None
        self._torch_settings = _read_torch_settings(sys.modules["torch"]) if "torch" in sys.modules else {}
        self._random_state, self._device_state = random_state.read(), device_random_state.read()

    def run(self, channel: connection.Connection) -> None:
        """Takes on the parent's state, and makes the call. This runs in the trial's process."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.clear()
        os.environ.update(self._environment)
        os.chdir(self._cwd)
        sys.path[:], sys.argv[:] = self._path, self._argv
        child = TrialChild(channel, self._folder, self._captured_streams)

        def prepare() -> Callable[[], object]:
            call: Callable[[], object] = serialization.loads(self._call, child.proxies.resolve)
            if self._log_level is not None:
                logging.root.setLevel(self._log_level)
                logging.root.handlers = [_ForwardingHandler(child)]
            if "torch" in sys.modules:
                _apply_torch_settings(sys.modules["torch"], self._torch_settings)
            random_state.restore(self._random_state, is_new_process=True)
            device_random_state.restore(self._device_state)
            return call

        child.run(prepare)


def _read_torch_settings(torch: Any) -> dict[str, Any]:
    """Leaves out those whose getter raises, as it does once torch's old and new switches for TF32 are mixed."""
    from oomwise._torch import private_api

    settings: dict[str, Any] = {}
    if torch.cuda.is_initialized() and (index := torch.cuda.current_device()):
        settings["current_device"] = index
    if device := private_api.default_device():
        settings["set_default_device"] = str(device)
    for getter, setter in _TORCH_SETTINGS:
        with contextlib.suppress(RuntimeError):
            settings[setter] = getattr(torch, getter)()
    for flag in _CUDNN_FLAGS:
        with contextlib.suppress(RuntimeError):
            settings[flag] = getattr(torch.backends.cudnn, flag)
    if torch.are_deterministic_algorithms_enabled():
        settings["warn_only"] = torch.is_deterministic_algorithms_warn_only_enabled()
    return settings


def _apply_torch_settings(torch: Any, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name == "warn_only":
            torch.use_deterministic_algorithms(True, warn_only=value)
        elif name == "current_device":
            torch.cuda.set_device(value)
        elif name not in _CUDNN_FLAGS:
            getattr(torch, name)(value)
        elif getattr(torch.backends.cudnn, name) != value:
            setattr(torch.backends.cudnn, name, value)


class _ForwardingHandler(logging.Handler):
    def __init__(self, child: TrialChild) -> None:
        super().__init__()
        self._child = child

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: value for name, value in vars(record).items() if isinstance(value, (str, int, float))}
        self._child.send("log", fields | {"msg": self.format(record), "exc_text": None})


class ForkServer:
    """The parent's handle on a server, which runs one trial at a time. It acts as that trial's `Process`."""

    def __init__(self) -> None:
        self._control, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        self._owner_pid = os.getpid()
        self.pid = self._process.pid
        self.exitcode: int | None = None

    @staticmethod
    def acquire() -> "ForkServer":
        """Returns an idle server, or starts one."""
        with contextlib.suppress(IndexError):
            while server := _idle_servers.pop():
                if server._owner_pid == os.getpid() and server._process.poll() is None:
                    return server
        return ForkServer()

    def start(self, request: TrialRequest, channel: connection.Connection) -> None:
        self.exitcode = None
        try:
            self._control.send(request)
            reduction.send_handle(self._control, channel.fileno(), self._process.pid)
            self.pid = self._control.recv()
        except (EOFError, OSError):
            self.exitcode = self._process.wait()
        except BaseException:
            self.shut_down()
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
        _idle_servers.append(self)

    def shut_down(self) -> None:
        if self._owner_pid == os.getpid():
            self._process.kill()
            self._process.wait()


_idle_servers: list[ForkServer] = []


@atexit.register
def _shut_down_idle_servers() -> None:
    for server in _idle_servers:
        server.shut_down()


def serve(descriptor: int) -> None:
    """The server's main loop. It answers each request with the trial's pid, and later with its exit code."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    control = connection.Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = control.recv()
            channel = connection.Connection(reduction.recv_handle(control))
            forking.preload(request.modules)
            task = functools.partial(request.run, channel)
            if not forking.can_use_devices_after_fork():  # so this server runs one trial itself
                control.send(os.getpid())
                task()
                forking.exit_child(0)
            trial = forking.fork(task)
            channel.close()
            del request, task
            control.send(trial.pid)
            while trial.is_alive():
                if control in connection.wait([control, trial.sentinel], timeout=0.2):  # the parent has died
                    forking.exit_child(1)
            control.send(trial.exitcode)
