"""`oomwise.load_checkpoint`"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise.cures.checkpoints import models, optimizers, sharded
from oomwise.cures.checkpoints.contents import Contents, read_all
from oomwise.cures.checkpoints.options import read_options
from oomwise.cures.checkpoints.stored import Store

_MOST_KEYS_NAMED = 8
# What can still refuse its state goes first, while the weights are untouched.
_SMALL, _MODEL, _OPTIMIZER = range(3)


def load_checkpoint(
    path: str | os.PathLike[str], options: Mapping[str, Any] | None = None, /, **objects: Any
) -> dict[str, Any]:
    """Stream a checkpoint into live objects, named by the file's keys, and return its other entries.

    A lone `model=` also takes a flat file of weights. The options are `weights_only` and `strict`, true by default.
    """
    chosen = read_options(options, weights_only=True, strict=True)
    if folder := sharded.find_folder(Path(path)):
        rest, left_over = sharded.load(folder, objects, chosen["strict"])
    else:
        with Store() as store:
            contents = Contents(store, Path(path), chosen["weights_only"])
            _load(store, str(path), contents, objects, chosen["strict"])
            rest = contents.read_the_rest()
        left_over = [key for key, entry in rest.items() if optimizers.holds_optimizer_state(entry)]
    for key in left_over:
        message = f"oomwise: nothing took the optimizer state in {path}, so training would start without it"
        warnings.warn(f"{message}: pass {key}=...", stacklevel=2)
    return rest


def _load(store: Store, path: str, contents: Contents, objects: dict[str, Any], strict: bool) -> None:
    """Takes the objects' entries out of `contents`."""
    if not isinstance(contents.entries, Mapping):
        raise OomwiseError(f"{path} holds a {type(contents.entries).__name__}, not a dict: read it with torch.load")
    entries = dict(contents.entries)
    for key, target in objects.items():
        if key not in entries and isinstance(target, torch.nn.Module) and contents.is_flat():
            entries = {key: contents.entries}
            break
    for key in objects:
        if key not in entries:
            keys = ", ".join(map(str, list(entries)[:_MOST_KEYS_NAMED])) or "nothing"
            raise OomwiseError(
                f"{path} has no '{key}'. Nothing was changed: name each object by a key of these: {keys}"
            )
    steps = [
        step
        for key, target in objects.items()
        for step in _plan(store, f"'{key}' in {path}", target, entries.pop(key), strict)
    ]
    for _, load in sorted(steps, key=lambda step: step[0]):
        load()
    contents.entries = entries


def _plan(
    store: Store, label: str, target: Any, saved: Any, strict: bool
) -> Iterator[tuple[int, Callable[[], object]]]:
    is_tensor = isinstance(saved, torch.Tensor)
    if optimizers.is_optimizer(target):
        yield _OPTIMIZER, optimizers.plan(store, label, target, saved)
    elif isinstance(target, torch.nn.Module) and isinstance(saved, Mapping):
        yield _MODEL, models.plan(store, label, target, saved, strict)
    elif hasattr(target, "load_state_dict") and isinstance(saved, Mapping):
        yield _SMALL, lambda: target.load_state_dict(read_all(store, saved))
    elif isinstance(target, torch.Generator) and is_tensor:
        yield _SMALL, lambda: target.set_state(store.read(saved))
    elif isinstance(target, torch.Tensor) and is_tensor and saved.shape == target.shape:
        yield _MODEL, lambda: store.copy(saved, target)
    elif isinstance(target, (list, tuple)) and isinstance(saved, (list, tuple)) and len(target) == len(saved):
        for one, entry in zip(target, saved, strict=True):
            yield from _plan(store, label, one, entry, strict)
    elif isinstance(target, Mapping) and isinstance(saved, Mapping) and target and target.keys() <= saved.keys():
        for key, one in target.items():
            yield from _plan(store, label, one, saved[key], strict)
    else:
        raise OomwiseError(
            f"{label} cannot be loaded into a {type(target).__name__}. "
            "Nothing was changed: leave it out, and take it from the result"
        )
