"""oomwise tells you why a PyTorch training run ran out of memory. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oomwise._base.errors import OomwiseError
    from oomwise.api import explain, simulated_gpu, watch
    from oomwise.cures.checkpoints.load import load_checkpoint
    from oomwise.cures.checkpoints.save import save_checkpoint
    from oomwise.cures.guard.guard import Guard
    from oomwise.cures.shared_data.share import share
    from oomwise.cures.trials.isolated import isolated
    from oomwise.cures.trials.out_of_memory import TrialOutOfMemory
    from oomwise.diagnose.findings import Finding, Report
    from oomwise.frameworks.budget import BudgetSampler
    from oomwise.frameworks.protect import protect

__version__ = "0.1.0"
__all__ = [
    "BudgetSampler",
    "Finding",
    "Guard",
    "OomwiseError",
    "Report",
    "TrialOutOfMemory",
    "explain",
    "isolated",
    "load_checkpoint",
    "protect",
    "save_checkpoint",
    "share",
    "simulated_gpu",
    "watch",
]

# Every watched process imports this package, so it loads nothing until a name is used.
_HOMES = {
    "BudgetSampler": "oomwise.frameworks.budget",
    "Finding": "oomwise.diagnose.findings",
    "Guard": "oomwise.cures.guard.guard",
    "OomwiseError": "oomwise._base.errors",
    "Report": "oomwise.diagnose.findings",
    "TrialOutOfMemory": "oomwise.cures.trials.out_of_memory",
    "explain": "oomwise.api",
    "isolated": "oomwise.cures.trials.isolated",
    "load_checkpoint": "oomwise.cures.checkpoints.load",
    "protect": "oomwise.frameworks.protect",
    "save_checkpoint": "oomwise.cures.checkpoints.save",
    "share": "oomwise.cures.shared_data.share",
    "simulated_gpu": "oomwise.api",
    "watch": "oomwise.api",
}
_NEED_TORCH = ("BudgetSampler", "Guard", "load_checkpoint", "protect", "save_checkpoint")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'oomwise' has no attribute {name!r}")
    if name in _NEED_TORCH:
        importlib.import_module("torch")  # the probe starts with it, and must not meet our modules half loaded
    return getattr(importlib.import_module(_HOMES[name]), name)


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("oomwise.api.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("oomwise.api.notebook").unload(shell)
