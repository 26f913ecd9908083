"""oomwise tells you why a PyTorch training run ran out of memory. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oomwise._api import explain, simulated_gpu, watch
    from oomwise._errors import OomwiseError
    from oomwise.diagnose.findings import Finding, Report
    from oomwise.integrations.protect import protect
    from oomwise.prevent.guard import Guard

__version__ = "0.1.0"
__all__ = ["Finding", "Guard", "OomwiseError", "Report", "explain", "protect", "simulated_gpu", "watch"]

# Every watched process imports this package, so it loads nothing until a name is used.
_HOMES = {
    "Finding": "oomwise.diagnose.findings",
    "Guard": "oomwise.prevent.guard",
    "OomwiseError": "oomwise._errors",
    "Report": "oomwise.diagnose.findings",
    "explain": "oomwise._api",
    "protect": "oomwise.integrations.protect",
    "simulated_gpu": "oomwise._api",
    "watch": "oomwise._api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'oomwise' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
