"""`--to-loggers` for Lightning."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from oomwise._base.fault_barrier import FaultBarrier
from oomwise._base.patching import patch
from oomwise.probe.hooks import around


def send_metrics(module: ModuleType, read: Callable[[], dict[str, float]], barrier: FaultBarrier) -> None:
    """Sends `read()` to the trainer's loggers at each step at which Lightning logs."""

    def on_step(connector: Any, *_: object) -> None:
        with barrier:
            trainer = connector.trainer
            is_due = connector.should_update_logs and not trainer.fit_loop._should_accumulate()
            if barrier.is_on and is_due and trainer.is_global_zero and (metrics := read()):
                for logger in trainer.loggers:
                    logger.log_metrics(dict(metrics), step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    patch(module._LoggerConnector, "update_train_step_metrics", around(before=on_step))
