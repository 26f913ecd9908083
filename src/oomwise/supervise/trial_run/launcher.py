"""The first moments of a trial run's process on Linux: it puts itself under the guard, and becomes the command."""

import json
import os
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from oomwise.supervise.trial_run import kernel, landlock, overlay
from oomwise.supervise.trial_run.processes import mark_this_process

_PR_SET_PDEATHSIG = 1


class Launch(NamedTuple):
    """What to start, and how. With no `command`, the process only finds out whether the guard works."""

    command: list[str]
    scratch: str
    mechanism: str
    is_in_ram: bool
    writable: list[str]
    replacements: dict[str, str]
    named: list[str]
    parent_pid: int
    caches: Sequence[str] = ()


def main(plan_descriptor: str, failure_descriptor: str) -> NoReturn:
    """Reports a failure on `failure_descriptor`, which otherwise closes as the command starts."""
    os.set_inheritable(int(failure_descriptor), False)
    try:
        with open(int(plan_descriptor), "rb") as plan:
            launch = Launch(*json.load(plan))
        if (layers := _guard(launch)) is not None:  # a layer in RAM can be reached in no other way
            with socket.socket(fileno=os.dup(int(failure_descriptor))) as channel:
                socket.send_fds(channel, [b" "], [layers])
        if launch.command:
            _become(launch.command)
    except Exception as error:
        problem = [getattr(error, "errno", None), getattr(error, "strerror", None) or str(error)]
        os.write(int(failure_descriptor), json.dumps(problem).encode())
        os._exit(1)
    os._exit(0)


def _guard(launch: Launch) -> int | None:
    """Returns the descriptor of the overlay's layers, if there are any."""
    layers = None
    mark_this_process(Path(launch.scratch))
    writable, named, caches = (list(map(Path, names)) for names in (launch.writable, launch.named, launch.caches))
    if launch.mechanism == "overlay":
        replacements = {Path(path): Path(file) for path, file in launch.replacements.items()}
        layers = overlay.enter(Path(launch.scratch), launch.is_in_ram, writable, replacements, named, caches)
    elif launch.mechanism == "landlock":
        landlock.forbid_writes_outside([*writable, *caches])
    kernel.call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != launch.parent_pid:
        os._exit(1)
    return layers


def _become(command: list[str]) -> NoReturn:
    """Starts the command without what Python changed for itself: two ignored signals, and the locale's variable."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    entries = (entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    os.execvpe(command[0], command, {name: value for name, _, value in entries if name})
