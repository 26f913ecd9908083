"""`--to-loggers`: adds memory and its forecast to what Trainer and Lightning send to their loggers."""

import functools
from types import ModuleType
from typing import Any

from oomwise._base.devices import HOST
from oomwise._base.fault_barrier import FaultBarrier
from oomwise._base.import_hooks import when_imported
from oomwise._base.patching import patch
from oomwise._base.sizes import MIB
from oomwise.evidence.forecasts import read_forecast
from oomwise.evidence.records import Levels
from oomwise.probe.events import notify, state
from oomwise.probe.hooks import around
from oomwise.probe.tracker import Tracker

_LIGHTNING_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"

_shield = FaultBarrier("sending memory to the job's loggers")


@functools.cache
def install() -> None:
    when_imported("transformers.trainer_callback", _patch_trainer)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.{_LIGHTNING_CONNECTOR}", _patch_lightning)


def _patch_trainer(module: ModuleType) -> None:
    patch(module.CallbackHandler, "on_log", around(before=_trainer_logs))


def _patch_lightning(module: ModuleType) -> None:
    patch(module._LoggerConnector, "update_train_step_metrics", around(before=_lightning_logs))


def _trainer_logs(handler: Any, arguments: Any = None, progress: Any = None, control: Any = None, *rest: Any) -> None:
    """Only the integrations hear of it, so that the progress bar and `trainer_state.json` stay as they were."""
    with _shield:
        if _shield.is_on and rest and "loss" in rest[0] and (series := _series()):
            for callback in handler.callbacks:
                if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
                    callback.on_log(arguments, progress, control, logs=dict(series), model=handler.model)


def _lightning_logs(connector: Any, *_: object) -> None:
    with _shield:
        trainer = connector.trainer
        is_due = connector.should_update_logs and not trainer.fit_loop._should_accumulate()
        if _shield.is_on and is_due and trainer.is_global_zero and (series := _series()):
            for logger in trainer.loggers:
                logger.log_metrics(dict(series), step=trainer.fit_loop.epoch_loop._batches_that_stepped)


def _series() -> dict[str, float]:
    probe = next((probe for probe in state.probes if probe.to_loggers), None)
    readings: list[tuple[int, Levels, Levels]] = []
    if probe is not None:
        notify(Tracker.gauges_wanted, readings, only=probe)
    if probe is None or not readings:
        return {}
    steps, levels, peaks = readings[0]
    series: dict[str, float] = {}
    for device, level in levels.items():
        name, peak = "host" if device == HOST else device.replace(":", ""), peaks.get(device, level)
        if device == HOST:
            sizes = {"resident": level.reserved, "peak": peak.reserved}
        else:
            sizes = {"allocated": level.allocated, "reserved": level.reserved, "peak": peak.allocated}
        series |= {f"oomwise/{name}_{gauge}_mib": size / MIB for gauge, size in sizes.items() if size is not None}
    if forecast := read_forecast(probe.folder, probe.launch_id):
        series["oomwise/growth_per_step_mib"] = forecast[0] / MIB
        series |= {} if forecast[1] is None else {"oomwise/steps_to_limit": max(0, forecast[1] - steps)}
    return series
