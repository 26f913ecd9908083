"""Reads files of weights without bringing them into RAM, and writes them without their data."""

import contextlib
import json
import os
import struct
import zipfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from oomwise._base.import_hooks import when_imported
from oomwise._base.patching import Function, Patches
from oomwise._base.sizes import MIB
from oomwise.probe.tensors import find_tensors
from oomwise.simulate.fit.files import FileGuard
from oomwise.simulate.fit.values import Values

_SMALLEST_MAPPED_BYTES = 16 * MIB
_MOST_VALUES = 400_000
_DEEPEST_NEST = 8
_SAFETENSORS_KINDS = {"bfloat": "BF", "float": "F", "uint": "U", "int": "I", "bool": "BOOL"}


class Weights:
    def __init__(self, values: Values, files: FileGuard, end: Callable[[str], object]) -> None:
        self._values, self._files, self._end = values, files, end

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.serialization, "load", self._load, torch)
        patches.wrap(torch.serialization, "save", self._save, torch)
        patches.set(torch.UntypedStorage, "from_file", staticmethod(self._mapping(torch.UntypedStorage.from_file)))
        torch.nn.modules.module.register_module_parameter_registration_hook(self._on_parameter)

        def follow_safetensors(module: ModuleType) -> None:
            patches.wrap(module, "save_file", self._save_safetensors)
            patches.wrap(
                module, "load_file", lambda load, filename, *a, **k: load(self._files.for_reading(filename), *a, **k)
            )

        def stop_at_uploads(module: ModuleType) -> None:
            for name in {"create_commit", "upload_folder", "upload_large_folder"} & set(dir(module.HfApi)):
                patches.wrap(module.HfApi, name, lambda *_, **__: self._end("upload"))

        when_imported("safetensors.torch", follow_safetensors)
        when_imported("huggingface_hub.hf_api", stop_at_uploads)

    def _on_parameter(self, _: object, __: str, parameter: torch.Tensor | None) -> None:
        if parameter is not None and parameter.is_floating_point():
            self._values.forget(parameter)

    def _mapping(self, from_file: Function) -> Function:
        def map_file(filename: Any, shared: bool = False, nbytes: int = 0) -> Any:
            storage = from_file(self._files.for_reading(filename), False, nbytes)
            self._values.note_mapped_file(storage)
            return storage

        return map_file

    def _load(self, original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        path = self._files.for_reading(f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None))
        is_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path)
        if is_file and os.path.getsize(path) >= _SMALLEST_MAPPED_BYTES and zipfile.is_zipfile(path):
            return original(os.fspath(path), *args, **kwargs | {"mmap": True})
        return original(f, *args, **kwargs)

    def _save(self, original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensor for _, tensor in find_tensors([("", obj)], _MOST_VALUES, _DEEPEST_NEST)]
        unknown_bytes = sum(tensor.nbytes for tensor in tensors if self._values.is_unknown(tensor))
        is_blank = isinstance(obj, torch.nn.Module) or unknown_bytes >= _SMALLEST_MAPPED_BYTES
        with torch.serialization.skip_data() if is_blank else contextlib.nullcontext():
            return original(obj, self._files.for_writing(f), *args, **kwargs)

    def _save_safetensors(
        self, original: Function, tensors: Any, filename: Any, metadata: Any = None, **_: Any
    ) -> None:
        """A file with a hole in place of the data takes no room."""
        if not any(map(self._values.is_unknown, tensors.values())):
            return original(tensors, self._files.for_writing(filename), metadata)  # type: ignore[no-any-return]
        header, start, known = {"__metadata__": metadata or {}}, 0, {}
        for name, tensor in sorted(tensors.items(), key=lambda entry: -entry[1].element_size()):
            span = [start, start + tensor.nbytes]
            header[name] = {"dtype": _safetensors_dtype(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
            if not self._values.is_unknown(tensor):
                known[start] = bytes(tensor.flatten().contiguous().view(torch.uint8).tolist())
            start = span[1]
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(filename, "wb") as file:
            data_start = file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(data_start + start)
            for offset, data in known.items():
                file.seek(data_start + offset)
                file.write(data)
        return None


def _safetensors_dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.").removesuffix("fn")
    kind = next(kind for kind in _SAFETENSORS_KINDS if name.startswith(kind))
    return _SAFETENSORS_KINDS[kind] + name.removeprefix(kind).upper()
