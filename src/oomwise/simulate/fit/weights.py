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
from oomwise._base.patching import Function, Patches, patched
from oomwise._base.sizes import MIB
from oomwise._torch.safetensors_dtypes import CODE_OF_DTYPE
from oomwise.probe.tensors import find_tensors
from oomwise.simulate.fit.values import Knowledge, UnknownValues

_SMALLEST_MAPPED_BYTES = 16 * MIB
_MOST_VALUES = 400_000
_DEEPEST_NESTING = 8


class WeightFiles:
    def __init__(self, values: UnknownValues, scratch: str) -> None:
        self._values, self._scratch = values, scratch
        self._would_read_file = False

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.serialization, "load", self._load, torch)
        patches.wrap(torch.serialization, "save", self._save, torch)
        patches.set(torch.UntypedStorage, "from_file", staticmethod(self._mapping(torch.UntypedStorage.from_file)))
        torch.serialization.add_safe_globals([float, int])  # a placeholder or a counter is saved as a call
        torch.nn.modules.module.register_module_parameter_registration_hook(self._on_parameter)

        def follow_safetensors(module: ModuleType) -> None:
            patches.wrap(module, "save_file", self._save_safetensors)

        when_imported("safetensors.torch", follow_safetensors)

    def _on_parameter(self, _: object, __: str, parameter: torch.Tensor | None) -> None:
        if parameter is not None and parameter.is_floating_point():
            self._values.mark(parameter, Knowledge.UNKNOWN)

    def _mapping(self, from_file: Function) -> Function:
        def map_file(filename: Any, shared: bool = False, nbytes: int = 0) -> Any:
            # A private mapping larger than RAM is refused. Only our own files may be shared, and so written.
            storage = from_file(filename, os.path.abspath(filename).startswith(self._scratch + os.sep), nbytes)
            self._values.note_mapped_file(storage)
            if self._would_read_file:
                self._values.count_on_host(storage)
            return storage

        return map_file

    def _load(self, original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        path = f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
        if not (isinstance(path, (str, os.PathLike)) and os.path.isfile(path)):
            return original(f, *args, **kwargs)
        if os.path.getsize(path) >= _SMALLEST_MAPPED_BYTES and zipfile.is_zipfile(path):
            target = str(args[0] if args else kwargs.get("map_location"))
            with patched(self, "_would_read_file", not kwargs.get("mmap") and target.startswith("cpu")):
                return original(os.fspath(path), *args, **kwargs | {"mmap": True})
        return original(f, *args, **kwargs)

    def _save(self, original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensor for _, tensor in find_tensors([("", obj)], _MOST_VALUES, _DEEPEST_NESTING)]
        unknown_bytes = sum(tensor.nbytes for tensor in tensors if self._values.is_unknown(tensor))
        skips_data = isinstance(obj, torch.nn.Module) or unknown_bytes >= _SMALLEST_MAPPED_BYTES
        if isinstance(f, (str, os.PathLike)) and os.path.isfile(f):  # it may be mapped, and must not be cut short
            with contextlib.suppress(OSError):
                os.unlink(f)
        with torch.serialization.skip_data() if skips_data else contextlib.nullcontext():
            return original(obj, f, *args, **kwargs)

    def _save_safetensors(
        self, original: Function, tensors: Any, filename: Any, metadata: Any = None, **_: Any
    ) -> None:
        if any(map(self._values.is_unknown, tensors.values())):
            write_sparse_file(filename, tensors, metadata, self._values.is_unknown)
        else:
            original(tensors, filename, metadata)


def write_sparse_file(
    filename: Any, tensors: dict[str, torch.Tensor], metadata: Any, is_unknown: Callable[[torch.Tensor], bool]
) -> None:
    """Writes a safetensors file with a hole in place of each unknown tensor, which takes no room on disk."""
    header, start, known = {"__metadata__": metadata or {}}, 0, {}
    for name, tensor in sorted(tensors.items(), key=lambda entry: -entry[1].element_size()):
        span = [start, start + tensor.nbytes]
        header[name] = {"dtype": CODE_OF_DTYPE[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        if not is_unknown(tensor):
            known[start] = bytes(tensor.cpu().flatten().contiguous().view(torch.uint8).tolist())
        start = span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        data_start = file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(data_start + start)
        for offset, data in known.items():
            file.seek(data_start + offset)
            file.write(data)
