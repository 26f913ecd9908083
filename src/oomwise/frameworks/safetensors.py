"""safetensors: records its loads and saves as those of a checkpoint."""

from types import ModuleType

from oomwise._base.patching import patch
from oomwise.probe.hooks import watch_load, watch_save


def watch(safetensors_torch: ModuleType) -> None:
    patch(safetensors_torch, "load_file", watch_load)
    patch(safetensors_torch, "save_file", watch_save)
