"""Notes the settings of Lightning's Trainer, so that advice can be given in them."""

from types import ModuleType
from typing import Any

from oomwise._base.patching import patch
from oomwise.frameworks.common.settings import note_settings
from oomwise.probe.hooks import around


def watch(module: ModuleType) -> None:
    def made(_: object, trainer: Any, *__: object) -> None:
        note_settings("lightning", trainer, ("accumulate_grad_batches",))

    patch(module.Trainer, "__init__", around(after=made))
