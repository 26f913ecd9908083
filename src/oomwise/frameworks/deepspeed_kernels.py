"""DeepSpeed under `fit`: its optimizers' kernels are neither built nor run, since they only change values."""

from types import ModuleType
from typing import Any

from oomwise._base.patching import Function
from oomwise.simulate.fit.session import RehearsalSession

_OPTIMIZERS = ("adam", "adagrad", "lamb", "lion")


class _NoKernels:
    def __getattr__(self, name: str) -> Function:
        return lambda *_, **__: 0


def skip_optimizer_kernels(builder: ModuleType, session: RehearsalSession) -> None:
    def load(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        return _NoKernels() if self.name.endswith(_OPTIMIZERS) else original(self, *args, **kwargs)

    session.patches.wrap(builder.OpBuilder, "load", load)
