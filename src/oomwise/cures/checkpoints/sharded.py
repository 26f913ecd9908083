"""State that is spread over ranks goes through `torch.distributed.checkpoint`, in that library's own folder."""

import contextlib
import importlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from oomwise._base.errors import OomwiseError
from oomwise.cures.checkpoints.optimizers import is_optimizer
from oomwise.cures.guard import modes, refusals

_METADATA = ".metadata"


def has_sharded_state(objects: dict[str, Any]) -> bool:
    models = [one for one in objects.values() if isinstance(one, torch.nn.Module)] if modes.has_process_group() else []
    return any(refusals.name_sharding(module) not in (None, "DeepSpeed") for one in models for module in one.modules())


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")


def find_folder(path: Path) -> Path | None:
    """A folder cannot be replaced in one move, and a kill between the two leaves the last one under another name."""
    folder = path if path.exists() else _beside(path.resolve(), "previous")
    return folder if (folder / _METADATA).is_file() else None


def _libraries() -> tuple[Any, Any]:
    name = "torch.distributed.checkpoint"
    return importlib.import_module(name), importlib.import_module(f"{name}.state_dict")


def _model_of(optimizer: Any, objects: dict[str, Any]) -> torch.nn.Module:
    first = optimizer.param_groups[0]["params"][0]
    for one in objects.values():
        if isinstance(one, torch.nn.Module) and any(parameter is first for parameter in one.parameters()):
            return one
    raise OomwiseError("a sharded optimizer's state is named after its model's weights: pass that model too")


def _state_of(value: Any, objects: dict[str, Any]) -> Any:
    states = _libraries()[1]
    if isinstance(value, torch.nn.Module):
        return states.get_model_state_dict(value)
    if is_optimizer(value):
        return states.get_optimizer_state_dict(_model_of(value, objects), value)
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.state_dict() if hasattr(value, "state_dict") else value


@contextlib.contextmanager
def _in_one_line(what: str) -> Iterator[None]:
    try:
        yield
    except _libraries()[0].CheckpointException as error:
        reason = str(next(iter(error.failures.values()))[0]).partition("\n")[0]
        raise OomwiseError(what.format(reason)) from error


def save(folder: Path, objects: dict[str, Any]) -> None:
    if folder.exists() and not (folder / _METADATA).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise OomwiseError(f"{folder} holds something else than a sharded checkpoint: pass a new name")
    partial, previous = _beside(folder, "partial"), _beside(folder, "previous")
    state = {key: _state_of(value, objects) for key, value in objects.items()}
    if dist.get_rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
    dist.barrier()
    with _in_one_line("cannot write the checkpoint ({}); the last one is whole: make room, or save elsewhere"):
        _libraries()[0].save(state, checkpoint_id=partial)
    if dist.get_rank() == 0:
        if folder.exists():
            shutil.rmtree(previous, ignore_errors=True)
            folder.rename(previous)
        partial.rename(folder)
        shutil.rmtree(previous, ignore_errors=True)
    dist.barrier()


def load(folder: Path, objects: dict[str, Any], strict: bool) -> tuple[dict[str, Any], list[str]]:
    """Returns the other entries, and the keys of optimizer state that nobody took, which is left unread."""
    library, states = _libraries()
    metadata = library.FileSystemReader(folder).read_metadata()
    paths = metadata.planner_data or {name: (name,) for name in metadata.state_dict_metadata}
    keys = list(dict.fromkeys(path[0] for path in paths.values()))
    if missing := [key for key in objects if key not in keys]:
        raise OomwiseError(f"{folder} has no '{missing[0]}': name each object by a key of these: {', '.join(keys)}")
    left_over = [
        key for key in keys if key not in objects and (key, "param_groups") in {one[:2] for one in paths.values()}
    ]
    in_place = {key: one for key, one in objects.items() if isinstance(one, torch.nn.Module) or is_optimizer(one)}
    state = {key: _state_of(value, objects) for key, value in in_place.items()}
    others = [name for name, path in paths.items() if path[0] not in (*in_place, *left_over)]
    state |= {name: _placeholder(metadata.state_dict_metadata[name]) for name in others}
    with _in_one_line("the checkpoint does not fit ({}): build the model and optimizer as they were when it was saved"):
        library.load(state, checkpoint_id=folder, planner=library.DefaultLoadPlanner(allow_partial_load=not strict))
    rest = _nested({paths[name]: state[name] for name in others})
    for key, target in objects.items():
        if isinstance(target, torch.nn.Module):
            states.set_model_state_dict(target, state[key])
        elif key in in_place:
            states.set_optimizer_state_dict(_model_of(target, objects), target, state[key])
        elif isinstance(target, torch.Tensor):
            target.detach().copy_(rest.pop(key))
        else:
            (target.set_state if isinstance(target, torch.Generator) else target.load_state_dict)(rest.pop(key))
    return rest, left_over


def _placeholder(entry: Any) -> Any:
    return torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "properties") else None


def _nested(values: dict[tuple[Any, ...], Any]) -> Any:
    """The library turns a dict's keys into strings, so whole numbers are the indices of a list."""
    if () in values:
        return values[()]
    groups: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for path, value in values.items():
        groups.setdefault(path[0], {})[path[1:]] = value
    if groups and all(isinstance(key, int) for key in groups):
        return [_nested(groups[index]) for index in sorted(groups)]
    return {key: _nested(group) for key, group in groups.items()}
