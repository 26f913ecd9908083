"""`torch.multiprocessing.spawn` raises an error that names the first of its ranks to fail."""

from types import ModuleType

from oomwise._base.patching import patch
from oomwise.probe.events import rank_failed
from oomwise.probe.hooks import around


def integrate(spawn: ModuleType) -> None:
    for error in (spawn.ProcessRaisedException, spawn.ProcessExitedException):
        patch(error, "__init__", around(after=_error_made))


def _error_made(_: object, error: object, *__: object) -> None:
    rank_failed(getattr(error, "error_pid", None) or getattr(error, "pid", None), getattr(error, "exit_code", 1))
