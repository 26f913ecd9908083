"""Streams an optimizer's saved state straight to the device where it will stay."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise._base.wording import describe_shape
from oomwise._torch import private_api, tree
from oomwise.cures.checkpoints.lazy_tensors import LazyTensors
from oomwise.cures.checkpoints.placement import keeping_devices

_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum")
# These tell one kind of optimizer from another, in every version of torch.
_DISTINCTIVE_OPTIONS = {"betas", "nesterov", "centered", "rho", "lr_decay", "etas", "beta2_decay", "amsgrad"}


def is_optimizer(target: object) -> bool:
    return hasattr(target, "param_groups") and hasattr(target, "state")


def _is_optimizer_state(entry: object) -> bool:
    return isinstance(entry, Mapping) and "param_groups" in entry and isinstance(entry.get("state"), Mapping)


def holds_optimizer_state(entry: Any, depth: int = 0) -> bool:
    inner = tree.children(entry) if depth < 2 else None
    return _is_optimizer_state(entry) or any(holds_optimizer_state(value, depth + 1) for _, value in inner or ())


def prepare_load(tensors: LazyTensors, label: str, optimizer: Any, saved: Any) -> Callable[[], None]:
    """Checks the groups and shapes, and returns the function that loads. `label` names the entry in errors."""
    if not _is_optimizer_state(saved):
        raise OomwiseError(f"{label} is not an optimizer's state: pass the optimizer under the key it was saved with")
    if mismatch := _find_mismatch(optimizer, saved):
        raise OomwiseError(f"{label} {mismatch}. Nothing was changed: build the optimizer as it was when it was saved")

    def load() -> None:
        with keeping_devices(lambda: optimizer.param_groups):  # a learning rate can be a tensor
            optimizer.load_state_dict(stream_state(tensors, optimizer, saved))

    return load


def _find_mismatch(optimizer: Any, saved: Any) -> str | None:
    old, new = saved["param_groups"], optimizer.param_groups
    if _group_sizes(old) != _group_sizes(new):
        return f"has groups of {_group_sizes(old)} parameters, but the optimizer has groups of {_group_sizes(new)}"
    old_options, new_options = _DISTINCTIVE_OPTIONS & old[0].keys(), _DISTINCTIVE_OPTIONS & new[0].keys()
    if old_options and new_options and old_options.isdisjoint(new_options):
        return f"is from another kind of optimizer than {type(optimizer).__name__}"
    for index, parameter in _parameters_by_index(optimizer, saved).items() if uses_torch_loading(optimizer) else ():
        for name, value in saved["state"].get(index, {}).items():
            if name in _SHAPED_LIKE_THE_PARAMETER and getattr(value, "shape", parameter.shape) != parameter.shape:
                found, expected = describe_shape(list(value.shape)), describe_shape(list(parameter.shape))
                return f"has {name} of {found} for parameter {index}, whose shape is {expected}"
    return None


def stream_state(tensors: LazyTensors, optimizer: Any, saved: Any, device: Any = "cpu") -> Any:
    """Returns the saved state on the devices and in the dtypes that `load_state_dict` keeps without a copy.

    A tensor whose place only the optimizer knows is read to `device`.
    """
    if not _is_optimizer_state(saved) or _group_sizes(saved["param_groups"]) != _group_sizes(optimizer.param_groups):
        return tensors.read_nested(saved, device)
    parameters = _parameters_by_index(optimizer, saved) if uses_torch_loading(optimizer) else {}
    optimizer.state.clear()  # or the old state and the new would be in memory together

    def read(path: tree.Path, leaf: Any) -> Any:
        parameter = parameters.get(path[0])
        if parameter is None or path[-1] == "step":
            return tensors.read(leaf, device)
        return tensors.read(leaf, parameter.device, parameter.dtype if parameter.is_floating_point() else None)

    rest = tensors.read_nested({key: value for key, value in saved.items() if key != "state"}, device)
    return {**rest, "state": tree.transform(saved["state"], read)}


def _group_sizes(groups: Any) -> list[int]:
    return [len(group["params"]) for group in groups]


def _parameters_by_index(optimizer: Any, saved: Any) -> dict[Any, torch.Tensor]:
    pairs = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    return {index: one for old, new in pairs for index, one in zip(old["params"], new["params"], strict=True)}


def uses_torch_loading(optimizer: Any) -> bool:
    """Whether `load_state_dict` is torch's own, with no hook before it. Accelerate's wrapper only passes it on."""
    inner = optimizer.optimizer if type(optimizer).__module__.startswith("accelerate.") else optimizer
    is_torchs = getattr(inner.load_state_dict, "__func__", None) is torch.optim.Optimizer.load_state_dict
    return is_torchs and not private_api.has_loading_hooks(inner)
