"""Attaches the probe to torch, and to each framework once the job has imported it."""

import functools
import importlib
from types import ModuleType

from oomwise.boot import FRAMEWORKS
from oomwise.boot.imports import when_imported
from oomwise.probe import events, hooks


def attach(folder: str, launch_id: str, trace: bool, to_loggers: bool) -> events.Probe:
    _install()
    if trace:
        hooks.start_allocation_history()
    if to_loggers:
        importlib.import_module(f"{__name__}.loggers").install()
    probe = events.Probe(folder, launch_id, trace, to_loggers)
    events.state.probes = [*events.state.probes, probe]
    return probe


@functools.cache
def _install() -> None:
    hooks.install()
    for watched, integration in FRAMEWORKS.items():
        when_imported(watched, functools.partial(_integrate, integration))


def _integrate(integration: str, module: ModuleType) -> None:
    importlib.import_module(f"{__name__}.{integration}").integrate(module)
