"""Lets pickles and checkpoints load that name modules which have since moved.

Pickle imports the module that it names, so `Finder` makes an empty one for each old path, which looks names up here.
"""

import importlib
from types import ModuleType
from typing import Any

_OLD_PACKAGES = ("oomwise._api.", "oomwise._errors.", "oomwise.integrations.", "oomwise.prevent.")
# Old and new paths under `oomwise`. A public name needs no row: from any old module, it is `oomwise.<name>`.
_MOVED = {
    "integrations.protect._install": "frameworks.protect._install",
    "integrations.protect.marks.Mark": "frameworks.common.protection_state.ProtectionState",
    "prevent.batches.costs.Cost": "cures.batches.costs.Cost",
    "prevent.batches.plan.Cells": "cures.batches.plan.Cells",
    "prevent.checkpoints.save.NotSaved": "cures.checkpoints.save.CheckpointNotSaved",
    "prevent.checkpoints.stored.NoSuchCheckpoint": "cures.checkpoints.lazy_tensors.CheckpointNotFound",
    "prevent.records.packing._from_bytes": "cures.shared_data.packing._from_bytes",
    "prevent.records.packing._tensor": "cures.shared_data.packing._rebuild_tensor",
    "prevent.records.share.ReadOnly": "cures.shared_data.share.ReadOnlyError",
    "prevent.records.share.SharedDict": "cures.shared_data.share.SharedDict",
    "prevent.records.share.SharedList": "cures.shared_data.share.SharedList",
    "prevent.records.stand_in.StandIn": "cures.shared_data.dataset_lists.CopyOnWriteList",
    "prevent.trials.messages.RemoteTraceback": "cures.trials.isolated.RemoteTraceback",
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        new_path = _MOVED.get(f"{self.__name__}.{name}".removeprefix("oomwise."))
        if new_path is None and name not in importlib.import_module("oomwise").__all__:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = f"oomwise.{new_path or name}".rpartition(".")
        vars(self)[name] = getattr(importlib.import_module(module), new_name)  # shared records ask at every read
        return vars(self)[name]


class Finder:
    """Goes last in `sys.meta_path`, so it is asked only about modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if not f"{name}.".startswith(_OLD_PACKAGES):
            return None
        return importlib.import_module("importlib.util").spec_from_loader(name, self, is_package=True)

    def create_module(self, spec: Any) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
