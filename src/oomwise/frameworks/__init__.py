"""Attaches the probe to torch, and to each framework once the job has imported it."""

import functools
import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from oomwise._base.import_hooks import expect, when_imported

if TYPE_CHECKING:
    from oomwise.probe.events import Probe

# Each framework's module that we patch, and the integration that does it.
FRAMEWORKS = {
    "deepspeed.runtime.engine": "deepspeed",
    "optuna.study.study": "optuna",
    "safetensors.torch": "safetensors",
    "torch.distributed.elastic.multiprocessing.errors": "torchrun",
    "torch.multiprocessing.spawn": "spawn",
    "transformers.trainer_callback": "transformers",
}
# The same for each module whose `Trainer` can be protected.
PROTECTED = {
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "hugging_face",
}


def expect_imports(protects: bool = False) -> None:
    """Follows the frameworks' imports from their start, since any of them may be what imports torch."""
    for name in [*FRAMEWORKS, *(PROTECTED if protects else ())]:
        if "torch" not in sys.modules and name not in sys.modules:
            expect(name)


def attach(folder: str, launch_id: str, trace: bool, to_loggers: bool) -> "Probe":
    from oomwise.probe import events, hooks

    hooks.install()
    _watch_frameworks()
    if trace:
        hooks.start_allocation_history()
    if to_loggers:
        importlib.import_module(f"{__name__}.loggers").install()
    probe = events.Probe(folder, launch_id, trace, to_loggers)
    events.state.probes = [*events.state.probes, probe]
    return probe


def adapt_for_rehearsal(*parts: Any) -> None:
    importlib.import_module(f"{__name__}.rehearsing").install(*parts)


@functools.cache
def _watch_frameworks() -> None:
    for watched, integration in FRAMEWORKS.items():
        when_imported(watched, functools.partial(_integrate, integration))


def _integrate(integration: str, module: ModuleType) -> None:
    importlib.import_module(f"{__name__}.{integration}").integrate(module)
