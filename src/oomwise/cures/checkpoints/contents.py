"""Opens a checkpoint's file or folder as one mapping of entries, with no tensor read yet."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise._torch import tree
from oomwise.cures.checkpoints import safetensor_files
from oomwise.cures.checkpoints.stored import Store, damaged
from oomwise.cures.checkpoints.torch_files import TorchFile

# What Trainer, Accelerate and `save_pretrained` call each entry's file, the preferred name first.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_FOLDER_ENTRIES = {
    "model": [name + suffix for name in _WEIGHTS for suffix in ("", ".index.json")],
    "optimizer": ["optimizer.pt", "optimizer.bin"],
    "scheduler": ["scheduler.pt", "scheduler.bin"],
    "scaler": ["scaler.pt"],
    "trainer_state": ["trainer_state.json"],
}


class Contents:
    def __init__(self, store: Store, path: Path, weights_only: bool) -> None:
        self._store, self._weights_only = store, weights_only
        # For each torch file, the entry that it is; None for the file that is all of them.
        self._torch_files: dict[str | None, TorchFile] = {}
        self.entries: Any = self._open_folder(path) if path.is_dir() else self._open_file(path, None)

    def _open_folder(self, folder: Path) -> dict[str, Any]:
        entries = {}
        for key, names in _FOLDER_ENTRIES.items():
            if path := next((folder / name for name in names if (folder / name).is_file()), None):
                entries[key] = self._open_file(path, key)
        if not entries:
            raise OomwiseError(f"{folder} holds no checkpoint: pass a file, or a folder such as out/checkpoint-500")
        return entries

    def _open_file(self, path: Path, key: str | None) -> Any:
        file = self._store.open(path)
        if path.suffix == ".json":
            try:
                content = json.loads(file.read())
                shards = sorted(set(content["weight_map"].values())) if path.name.endswith(".index.json") else None
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise damaged(path, "it is not the JSON that its name says") from error
            return content if shards is None else self._join([path.with_name(Path(name).name) for name in shards])
        if safetensor_files.is_safetensors(file):
            return safetensor_files.outline(self._store, file)
        self._torch_files[key] = TorchFile(self._store, file, self._weights_only)
        return self._torch_files[key].outline()

    def _join(self, shards: list[Path]) -> dict[str, Any]:
        weights = {name: tensor for shard in shards for name, tensor in self._open_file(shard, "").items()}
        self._torch_files.pop("", None)
        return weights

    def is_flat(self) -> bool:
        """Whether it is one model's weights, and nothing else."""
        values = list(self.entries.values()) if isinstance(self.entries, Mapping) else []
        return 2 * sum(isinstance(value, torch.Tensor) for value in values) > len(values)

    def read_the_rest(self) -> dict[str, Any]:
        """Call once nothing refers to the entries that were taken out."""
        rest = dict(self.entries)
        for key, file in self._torch_files.items():
            content = file.with_tensors_in_use() if key is None or key in rest else None
            if content is not None:
                rest |= {name: content[name] for name in rest} if key is None else {key: content}
        return {name: read_all(self._store, entry) for name, entry in rest.items()}


def read_all(store: Store, entry: Any) -> Any:
    if not any(store.holds(leaf) for _, leaf in tree.leaves(entry)):
        return entry
    return tree.transform(entry, lambda _, leaf: store.read(leaf))
