"""oomwise tells you why a PyTorch training run ran out of memory. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oomwise._api import explain, simulated_gpu, watch
    from oomwise._errors import OomwiseError
    from oomwise.diagnose.findings import Finding, Report
    from oomwise.integrations.budget import BudgetSampler
    from oomwise.integrations.protect import protect
    from oomwise.prevent.checkpoints.load import load_checkpoint
    from oomwise.prevent.checkpoints.save import save_checkpoint
    from oomwise.prevent.guard import Guard
    from oomwise.prevent.records.share import share
    from oomwise.prevent.trials.isolated import isolated
    from oomwise.prevent.trials.verdict import TrialOutOfMemory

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
    "BudgetSampler": "oomwise.integrations.budget",
    "Finding": "oomwise.diagnose.findings",
    "Guard": "oomwise.prevent.guard",
    "OomwiseError": "oomwise._errors",
    "Report": "oomwise.diagnose.findings",
    "TrialOutOfMemory": "oomwise.prevent.trials.verdict",
    "explain": "oomwise._api",
    "isolated": "oomwise.prevent.trials.isolated",
    "load_checkpoint": "oomwise.prevent.checkpoints.load",
    "protect": "oomwise.integrations.protect",
    "save_checkpoint": "oomwise.prevent.checkpoints.save",
    "share": "oomwise.prevent.records.share",
    "simulated_gpu": "oomwise._api",
    "watch": "oomwise._api",
}
_NEED_TORCH = ("BudgetSampler", "Guard", "load_checkpoint", "protect", "save_checkpoint")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'oomwise' has no attribute {name!r}")
    if name in _NEED_TORCH:
        importlib.import_module("torch")  # the probe starts with it, and must not meet our modules half loaded
    return getattr(importlib.import_module(_HOMES[name]), name)


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("oomwise._api.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("oomwise._api.notebook").unload(shell)
