"""`oomwise.load_checkpoint`: checks every object against the checkpoint first, and then loads them all."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise.cures.checkpoints import model_state, optimizer_state, placement, read_options, sharded
from oomwise.cures.checkpoints.lazy_tensors import LazyTensors
from oomwise.cures.checkpoints.reader import CheckpointReader

_MOST_KEYS_SHOWN = 8
# The order of loading. Schedulers and their like cannot be checked, so they go while the weights are still untouched.
_UNCHECKED, _WEIGHTS, _OPTIMIZER = range(3)


def load_checkpoint(
    path: str | os.PathLike[str], options: Mapping[str, Any] | None = None, /, **objects: Any
) -> dict[str, Any]:
    """Load a checkpoint into live objects without a second copy in memory, and return its other entries.

    Each keyword is a key of the checkpoint: `load_checkpoint(path, model=model, optimizer=optimizer)`. A lone `model=`
    also takes a file that holds only weights. `options` can set `weights_only` and `strict`, both true by default.
    """
    options = read_options(options, weights_only=True, strict=True)
    if folder := sharded.find_folder(Path(path)):
        rest, unused_optimizers = sharded.load(folder, objects, options["strict"])
    else:
        with LazyTensors() as tensors:
            reader = CheckpointReader(tensors, Path(path), options["weights_only"])
            _load_objects(tensors, str(path), reader, objects, options["strict"])
            rest = reader.read_remaining()
        unused_optimizers = [key for key, entry in rest.items() if optimizer_state.holds_optimizer_state(entry)]
    for key in unused_optimizers:
        message = f"oomwise: the optimizer state in {path} was not loaded, so training would resume without it"
        warnings.warn(f"{message}: pass {key}=...", stacklevel=2)
    for key in _keys_of_weights(rest):
        message = f"oomwise: nothing took the weights in {path}, so training would resume without them"
        warnings.warn(f"{message}: pass {key}=...", stacklevel=2)
    return rest


def _keys_of_weights(rest: dict[str, Any]) -> list[str]:
    """Returns the keys of the entries that are state dicts of models."""

    def has_weights(entry: object) -> bool:
        entries = entry.items() if isinstance(entry, Mapping) else ()
        return any(isinstance(one, torch.Tensor) and str(name).endswith("weight") for name, one in entries)

    return [key for key, entry in [("model", rest), *rest.items()] if has_weights(entry)]


def _load_objects(
    tensors: LazyTensors, path: str, reader: CheckpointReader, objects: dict[str, Any], strict: bool
) -> None:
    """Loads the objects, and removes their entries from the reader."""
    if not isinstance(reader.entries, Mapping):
        raise OomwiseError(f"{path} holds one {type(reader.entries).__name__}, not a dict: read it with torch.load")
    entries = dict(reader.entries)
    models = [key for key, target in objects.items() if key not in entries and isinstance(target, torch.nn.Module)]
    if models and reader.is_bare_state_dict():
        entries = {models[0]: reader.entries}
    if missing := [key for key in objects if key not in entries]:
        keys = ", ".join(map(str, list(entries)[:_MOST_KEYS_SHOWN])) or "it has none"
        raise OomwiseError(
            f"{path} has no '{missing[0]}'. Nothing was changed: pass each object under one of its keys ({keys})"
        )
    loads = [
        load
        for key, target in objects.items()
        for load in _prepare_loads(tensors, f"'{key}' in {path}", target, entries.pop(key), strict)
    ]
    for _, load in sorted(loads, key=lambda entry: entry[0]):
        load()
    reader.entries = entries


def _prepare_loads(
    tensors: LazyTensors, label: str, target: Any, saved: Any, strict: bool
) -> Iterator[tuple[int, Callable[[], object]]]:
    """Checks the target against its entry, and yields the functions that load it, each with its place in the order."""
    is_tensor = isinstance(saved, torch.Tensor)
    if optimizer_state.is_optimizer(target):
        yield _OPTIMIZER, optimizer_state.prepare_load(tensors, label, target, saved)
    elif isinstance(target, torch.nn.Module) and isinstance(saved, Mapping):
        yield _WEIGHTS, model_state.prepare_load(tensors, label, target, saved, strict)
    elif hasattr(target, "load_state_dict") and isinstance(saved, Mapping):
        yield _UNCHECKED, lambda: placement.load_state(target, tensors.read_nested(saved))
    elif isinstance(target, torch.Generator) and is_tensor:
        yield _UNCHECKED, lambda: target.set_state(tensors.read(saved))
    elif isinstance(target, torch.Tensor) and is_tensor and saved.shape == target.shape:
        yield _WEIGHTS, lambda: tensors.copy(saved, target)
    elif isinstance(target, (list, tuple)) and isinstance(saved, (list, tuple)) and len(target) == len(saved):
        for one, entry in zip(target, saved, strict=True):
            yield from _prepare_loads(tensors, label, one, entry, strict)
    elif isinstance(target, Mapping) and isinstance(saved, Mapping) and target and target.keys() <= saved.keys():
        for key, one in target.items():
            yield from _prepare_loads(tensors, label, one, saved[key], strict)
    else:
        raise OomwiseError(
            f"{label} cannot be loaded into the {type(target).__name__} that was passed. "
            "Nothing was changed: leave that argument out, and take the entry from the returned dict"
        )
