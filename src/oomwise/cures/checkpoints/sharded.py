"""Saves and loads state that is sharded over ranks, as a folder of `torch.distributed.checkpoint` (DCP)."""

import contextlib
import importlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from oomwise._base.errors import OomwiseError
from oomwise.cures.checkpoints import placement, state_of
from oomwise.cures.checkpoints.optimizer_state import is_optimizer
from oomwise.cures.guard import distributed

_METADATA = ".metadata"


def has_sharded_state(objects: dict[str, Any]) -> bool:
    models = (
        [one for one in objects.values() if isinstance(one, torch.nn.Module)] if distributed.has_process_group() else []
    )
    return any(distributed.sharding_of(module) not in (None, "DeepSpeed") for one in models for module in one.modules())


def _hidden_sibling(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")


def find_folder(path: Path) -> Path | None:
    """Returns the DCP folder at `path`, if any. A kill between the two renames of a save leaves it as `previous`."""
    folder = path if path.exists() else _hidden_sibling(path.resolve(), "previous")
    return folder if (folder / _METADATA).is_file() else None


def _dcp() -> Any:
    """Imports DCP on first use, since that is slow."""
    importlib.import_module("torch.distributed.checkpoint.state_dict")
    return importlib.import_module("torch.distributed.checkpoint")


def _model_of(optimizer: Any, objects: dict[str, Any]) -> torch.nn.Module:
    first = optimizer.param_groups[0]["params"][0]
    for one in objects.values():
        if isinstance(one, torch.nn.Module) and any(parameter is first for parameter in one.parameters()):
            return one
    raise OomwiseError("a sharded optimizer's state is keyed by the names of its model's weights: pass that model too")


def _sharded_state_of(value: Any, objects: dict[str, Any]) -> Any:
    if isinstance(value, torch.nn.Module):
        return _dcp().state_dict.get_model_state_dict(value)
    if is_optimizer(value):
        return _dcp().state_dict.get_optimizer_state_dict(_model_of(value, objects), value)
    return state_of(value)


@contextlib.contextmanager
def _one_line_errors(template: str) -> Iterator[None]:
    """Replaces DCP's report of every rank's traceback with the first rank's reason."""
    try:
        yield
    except _dcp().CheckpointException as error:
        reason = str(next(iter(error.failures.values()))[0]).partition("\n")[0]
        raise OomwiseError(template.format(reason)) from error


def save(folder: Path, objects: dict[str, Any]) -> None:
    if folder.exists() and not (folder / _METADATA).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise OomwiseError(f"{folder} exists and is not a sharded checkpoint: save under another name")
    partial, previous = _hidden_sibling(folder, "partial"), _hidden_sibling(folder, "previous")
    state = {key: _sharded_state_of(value, objects) for key, value in objects.items()}
    if dist.get_rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
    dist.barrier()
    with _one_line_errors("cannot save ({}); the previous checkpoint is intact: free space, or save elsewhere"):
        _dcp().save(state, checkpoint_id=partial)
    if dist.get_rank() == 0:
        if folder.exists():
            shutil.rmtree(previous, ignore_errors=True)
            folder.rename(previous)
        partial.rename(folder)
        shutil.rmtree(previous, ignore_errors=True)
    dist.barrier()


def load(folder: Path, objects: dict[str, Any], strict: bool) -> tuple[dict[str, Any], list[str]]:
    """Loads the objects. Returns the other entries, and the keys of optimizer state that was left unread."""
    dcp = _dcp()
    metadata = dcp.FileSystemReader(folder).read_metadata()
    paths = metadata.planner_data or {name: (name,) for name in metadata.state_dict_metadata}
    keys = list(dict.fromkeys(path[0] for path in paths.values()))
    if missing := [key for key in objects if key not in keys]:
        raise OomwiseError(f"{folder} has no '{missing[0]}': pass objects under its keys, which are {', '.join(keys)}")
    optimizers = {path[0] for path in paths.values() if path[1:2] == ("param_groups",)}
    unused_optimizers = [key for key in keys if key in optimizers and key not in objects]
    in_place = {key: one for key, one in objects.items() if isinstance(one, torch.nn.Module) or is_optimizer(one)}
    state = {key: _sharded_state_of(value, objects) for key, value in in_place.items()}
    others = [name for name, path in paths.items() if path[0] not in (*in_place, *unused_optimizers)]
    state |= {name: _placeholder(metadata.state_dict_metadata[name]) for name in others}
    with _one_line_errors("the checkpoint does not match ({}): build the model and optimizer as they were saved"):
        dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=not strict))
    rest = _unflatten({paths[name]: state[name] for name in others})
    for key, target in objects.items():
        if isinstance(target, torch.nn.Module):
            dcp.state_dict.set_model_state_dict(target, state[key])
        elif key in in_place:
            dcp.state_dict.set_optimizer_state_dict(_model_of(target, objects), target, state[key])
        elif isinstance(target, torch.Tensor):
            target.detach().copy_(rest.pop(key))
        elif isinstance(target, torch.Generator):
            target.set_state(rest.pop(key))
        else:
            placement.load_state(target, rest.pop(key))
    return rest, unused_optimizers


def _placeholder(entry: Any) -> Any:
    return torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "properties") else None


def _unflatten(values: dict[tuple[Any, ...], Any]) -> Any:
    """Rebuilds nested dicts and lists from paths. DCP makes every dict key a string, so an int is a list's index."""
    if () in values:
        return values[()]
    groups: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for path, value in values.items():
        groups.setdefault(path[0], {})[path[1:]] = value
    if groups and all(isinstance(key, int) for key in groups):
        return [_unflatten(groups[index]) for index in sorted(groups)]
    return {key: _unflatten(group) for key, group in groups.items()}
