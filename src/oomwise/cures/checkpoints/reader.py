"""Opens a checkpoint's file or folder as one mapping of entries, without reading any tensor yet."""

import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise._torch.safetensors_dtypes import DTYPE_OF_CODE
from oomwise.cures.checkpoints.lazy_tensors import LazyTensors, damaged
from oomwise.cures.checkpoints.torch_files import TorchFile

# What Trainer, Accelerate and `save_pretrained` call each entry's file, with the preferred name first.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_FOLDER_ENTRIES = {
    "model": [name + suffix for name in _WEIGHTS for suffix in ("", ".index.json")],
    "optimizer": ["optimizer.pt", "optimizer.bin"],
    "scheduler": ["scheduler.pt", "scheduler.bin"],
    "scaler": ["scaler.pt"],
    "trainer_state": ["trainer_state.json"],
}
# A safetensors file starts with the length of its JSON header.
_LENGTH_BYTES = 8


class CheckpointReader:
    """`entries` is the checkpoint's content, in which each tensor is a meta tensor that `tensors` can read."""

    def __init__(self, tensors: LazyTensors, path: Path, weights_only: bool) -> None:
        self._tensors, self._weights_only = tensors, weights_only
        # By the entry that each file holds. The key is None for a file that holds the whole checkpoint.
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
        file = self._tensors.open(path)
        if path.suffix == ".json":
            try:
                content = json.loads(file.read())
                shards = sorted(set(content["weight_map"].values())) if path.name.endswith(".index.json") else None
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise damaged(path, "its JSON is invalid or incomplete") from error
            return content if shards is None else self._open_shards([path.with_name(Path(one).name) for one in shards])
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if file.read(1) == b"{" and header_bytes < file.seek(0, io.SEEK_END):
            return self._open_safetensors(file, header_bytes)
        self._torch_files[key] = TorchFile(self._tensors, file, self._weights_only)
        return self._torch_files[key].read_structure()

    def _open_shards(self, shards: list[Path]) -> dict[str, Any]:
        weights = {name: tensor for shard in shards for name, tensor in self._open_file(shard, "").items()}
        self._torch_files.pop("", None)  # a shard is not an entry
        return weights

    def _open_safetensors(self, file: io.FileIO, header_bytes: int) -> dict[str, torch.Tensor]:
        """Reads the header alone. The safetensors library would map the whole file, and keep the pages that it read."""
        file.seek(_LENGTH_BYTES)
        weights = {}
        try:
            for name, entry in json.loads(file.read(header_bytes)).items():
                if name != "__metadata__":
                    dtype, (start, end) = DTYPE_OF_CODE[entry["dtype"]], entry["data_offsets"]
                    if start < 0 or end - start != math.prod(entry["shape"]) * dtype.itemsize:
                        raise ValueError(f"the size of {name} does not match its shape")
                    weights[name] = torch.empty(entry["shape"], dtype=dtype, device="meta")
                    self._tensors.register(weights[name].untyped_storage(), file, _LENGTH_BYTES + header_bytes + start)
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise damaged(file.name, f"its header cannot be read: {str(error)[:80]}") from error
        return weights

    def is_bare_state_dict(self) -> bool:
        """Whether the file is one model's weights and nothing else, which shows in most entries being tensors."""
        values = list(self.entries.values()) if isinstance(self.entries, Mapping) else []
        return 2 * sum(isinstance(value, torch.Tensor) for value in values) > len(values)

    def read_remaining(self) -> dict[str, Any]:
        """Reads what is left in `entries`. Drop every reference to the others first, or they are read again too."""
        rest = dict(self.entries)
        for key, file in self._torch_files.items():
            content = file.read_tensors_in_use() if key is None or key in rest else None
            if content is not None:
                rest |= {name: content[name] for name in rest} if key is None else {key: content}
        return {name: self._tensors.read_nested(entry) for name, entry in rest.items()}
