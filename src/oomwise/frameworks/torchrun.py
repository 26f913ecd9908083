"""Only torchrun learns how its ranks ended. `accelerate launch` runs it too."""

from types import ModuleType

from oomwise._base.patching import patch
from oomwise.probe.events import rank_failed
from oomwise.probe.hooks import around


def integrate(errors: ModuleType) -> None:
    patch(errors.ProcessFailure, "__init__", around(after=_failure_noted))


def _failure_noted(_: object, failure: object, *__: object) -> None:
    rank_failed(getattr(failure, "pid", None), getattr(failure, "exitcode", None))
