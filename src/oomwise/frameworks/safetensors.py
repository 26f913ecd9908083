"""safetensors files are checkpoints too."""

from types import ModuleType

from oomwise._base.patching import patch
from oomwise.probe.hooks import watch_load, watch_save


def integrate(safetensors_torch: ModuleType) -> None:
    patch(safetensors_torch, "load_file", watch_load)
    patch(safetensors_torch, "save_file", watch_save)
