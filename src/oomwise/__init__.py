"""oomwise tells you why a PyTorch training run ran out of memory. Only the names in `__all__` are public."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from oomwise import _old_pickles

if TYPE_CHECKING:
    from oomwise._base.errors import OomwiseError as OomwiseError
    from oomwise.api import explain as explain
    from oomwise.api import simulated_gpu as simulated_gpu
    from oomwise.api import watch as watch
    from oomwise.cures.checkpoints.load import load_checkpoint as load_checkpoint
    from oomwise.cures.checkpoints.save import save_checkpoint as save_checkpoint
    from oomwise.cures.guard.guard import Guard as Guard
    from oomwise.cures.shared_data.share import share as share
    from oomwise.cures.trials.isolated import isolated as isolated
    from oomwise.cures.trials.out_of_memory import TrialOutOfMemory as TrialOutOfMemory
    from oomwise.diagnose.findings import Finding as Finding
    from oomwise.diagnose.findings import Report as Report
    from oomwise.frameworks.budget import BudgetSampler as BudgetSampler
    from oomwise.frameworks.protect import protect as protect

__version__ = "0.1.0"

# Every watched process imports this package, so each name's module is imported only when the name is used.
_MODULE_OF = {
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
__all__ = list(_MODULE_OF)
_NEED_TORCH = ("BudgetSampler", "Guard", "load_checkpoint", "protect", "save_checkpoint")

sys.meta_path.append(_old_pickles.Finder())


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'oomwise' has no attribute {name!r}")
    if name in _NEED_TORCH:
        importlib.import_module("torch")  # first: this starts the probe, which must not find our modules half imported
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("oomwise.api.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("oomwise.api.notebook").unload(shell)
