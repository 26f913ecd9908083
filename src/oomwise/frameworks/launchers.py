"""torch's own launchers: records which rank failed and how, which only the launcher learns."""

from types import ModuleType

from oomwise._base.patching import patch
from oomwise.probe.events import rank_failed
from oomwise.probe.hooks import around


def watch_torchrun(errors: ModuleType) -> None:
    """Also covers `accelerate launch`, which runs torchrun."""
    patch(errors.ProcessFailure, "__init__", around(after=_torchrun_rank_failed))


def _torchrun_rank_failed(_: object, failure: object, *__: object) -> None:
    rank_failed(getattr(failure, "pid", None), getattr(failure, "exitcode", None))


def watch_spawn(spawn: ModuleType) -> None:
    """Follows the errors of `torch.multiprocessing.spawn`, which name the first rank to fail."""
    for error in (spawn.ProcessRaisedException, spawn.ProcessExitedException):
        patch(error, "__init__", around(after=_spawned_rank_failed))


def _spawned_rank_failed(_: object, error: object, *__: object) -> None:
    rank_failed(getattr(error, "error_pid", None) or getattr(error, "pid", None), getattr(error, "exit_code", 1))
