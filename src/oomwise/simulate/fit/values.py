"""Makes tensors that have a shape and no values, and notes where the script reads one.

They are ordinary CPU tensors over one mapping that is never written, so parameters, views, copies and subclasses work
as usual. Tensors that do not depend on weights, such as tokens and masks, keep their values, since scripts decide
shapes by them.
"""

import linecache
import mmap
import operator
import re
import sys
import weakref
from typing import Any

import torch

from oomwise._base.code_origin import is_torch_or_own_file, is_user_file
from oomwise._base.patching import Function, Patches
from oomwise._base.sizes import GIB
from oomwise._torch import private_api
from oomwise.evidence.rehearsal import Guess
from oomwise.probe.tensors import storages
from oomwise.probe.user_frames import calling_frame, format_location
from oomwise.simulate.ops import TensorLayout

# Up to here a tensor has memory of its own, which holds a placeholder value.
SMALL_BYTES = 64

_LINUX_NORESERVE = 0x4000
_OFFSET_BYTES = 64
_SPREAD_BYTES = GIB // 4
_WEIGHT_DTYPES = (torch.uint8, torch.int8)
_MOST_GUESSES = 50
_NAN_CHECK = re.compile(r"isnan|isinf|isfinite")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_CONVERSIONS = ("neg", "abs", "round", "int", "trunc", "floor", "ceil")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "bool")

guesses: dict[Guess, None] = {}


def _map_untouched_pages(size_bytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size_bytes)
    flags = mmap.MAP_PRIVATE | (_LINUX_NORESERVE if sys.platform == "linux" else 0)
    return mmap.mmap(-1, size_bytes, flags)


class UnknownValues:
    def __init__(self) -> None:
        self._unknown: dict[int, weakref.ref[Any]] = {}
        self._files: dict[int, tuple[weakref.ref[Any], range]] = {}
        self._mapping = _map_untouched_pages(2 * _SPREAD_BYTES)
        self._offset = 0

    def placeholder(self, layout: TensorLayout, fill: int = 0) -> torch.Tensor:
        if layout.bytes <= SMALL_BYTES:
            tensor = torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="cpu")
            tensor.fill_(fill)
        else:
            if layout.bytes + _SPREAD_BYTES > len(self._mapping):
                self._mapping = _map_untouched_pages(layout.bytes * 5 // 4 + _SPREAD_BYTES)
            # Libraries tell tied weights by their addresses, so each storage starts at its own.
            self._offset = (self._offset + _OFFSET_BYTES) % _SPREAD_BYTES
            flat = torch.frombuffer(self._mapping, dtype=torch.uint8, count=layout.bytes, offset=self._offset)
            tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
            tensor.set_(flat.untyped_storage(), 0, layout.size, layout.stride)
        self.mark_unknown(tensor)
        return tensor

    def mark_unknown(self, tensor: torch.Tensor) -> None:
        for storage in storages(tensor):
            key = private_api.storage_key(storage)
            if key not in self._unknown:
                self._unknown[key] = weakref.ref(storage, lambda _, key=key: self._unknown.pop(key, None))  # type: ignore[misc]

    def note_mapped_file(self, storage: torch.UntypedStorage) -> None:
        """Marks a file's weights as unknown, so that they stay on disk. Its integers may be data, and stay known."""
        key, span = private_api.storage_key(storage), range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        self._files[key] = weakref.ref(storage, lambda _: self._files.pop(key, None)), span

    def is_unknown(self, tensor: torch.Tensor) -> bool:
        try:
            if private_api.storage_key_of(tensor) in self._unknown:
                return True
        except RuntimeError:  # sparse
            return False
        if not self._files or not (tensor.is_floating_point() or tensor.dtype in _WEIGHT_DTYPES):
            return False
        address = tensor.data_ptr()
        return tensor.dim() > 0 and any(address in span for _, span in list(self._files.values()))


def note_guess(kind: str) -> None:
    """Notes that the calling line used an unknown value. Libraries' checks for NaN are left out as harmless."""
    frame = calling_frame(is_torch_or_own_file)
    if frame is None or len(guesses) >= _MOST_GUESSES:
        return
    filename, line = frame.f_code.co_filename, frame.f_lineno
    if is_user_file(filename):
        guesses[Guess(kind, format_location(filename, line), is_users=True)] = None
    elif not _NAN_CHECK.search("".join(linecache.getlines(filename)[line - 1 : line + 3])):
        path_in_library = filename.replace("\\", "/").rpartition("-packages/")[2]
        guesses[Guess(kind, f"{path_in_library}:{line}", is_users=False)] = None


class PlaceholderFloat(float):
    """What `.item()` returns for an unknown value. Logging it is harmless, but comparing it is noted as a guess."""

    __hash__ = float.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _arithmetic_method(name: str) -> Function:
    def method(self: PlaceholderFloat, *other: Any) -> Any:
        result = getattr(float, name)(self, *other)
        if type(result) is int:
            note_guess("count")
        return PlaceholderFloat(result) if type(result) is float else result

    return method


def _as_placeholders(value: Any) -> Any:
    return list(map(_as_placeholders, value)) if type(value) is list else PlaceholderFloat(value)


def _comparison_method(name: str) -> Function:
    def method(self: PlaceholderFloat, *other: Any) -> Any:
        note_guess("branch")
        return getattr(operator, name.replace("bool", "truth"))(float(self), *other)

    return method


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_CONVERSIONS):
    setattr(PlaceholderFloat, f"__{_name}__", _arithmetic_method(f"__{_name}__"))
for _name in _COMPARISONS:
    setattr(PlaceholderFloat, f"__{_name}__", _comparison_method(_name))


def watch_reads(patches: Patches, values: UnknownValues) -> None:
    """Wraps the methods by which a script reads a tensor's values."""

    def read(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        if values.is_unknown(tensor):
            if tensor.is_floating_point() and type(result) in (float, list):
                return _as_placeholders(result)
            note_guess("branch" if type(result) is bool else "count")
        return result

    def as_float(original: Function, tensor: torch.Tensor) -> Any:
        """Notes the guess at once, since `float()` can only return a plain float, which cannot be followed."""
        if values.is_unknown(tensor):
            note_guess("count")
        return original(tensor)

    for name in ("item", "tolist", "numpy", "__bool__", "__int__", "__index__"):
        patches.wrap(torch.Tensor, name, read)
    patches.wrap(torch.Tensor, "__float__", as_float)
