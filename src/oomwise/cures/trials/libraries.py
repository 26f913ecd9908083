"""Imports once, where trials are forked from, what each of them would otherwise import again."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterable

# Libraries that are slow to import, and do not start a GPU's driver by it.
_SLOW = {"torch", "transformers", "datasets", "optuna", "lightning", "pytorch_lightning", "numpy", "sklearn"}
_tried: set[str] = set()
used_by_trials: dict[str, None] = {}


def imported() -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] in _SLOW]


def preload(names: Iterable[str]) -> None:
    new = [name for name in names if name not in _tried and name not in sys.modules]
    _tried.update(new)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in new:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    if "torch" in sys.modules:
        importlib.import_module("oomwise.probe.hooks")
