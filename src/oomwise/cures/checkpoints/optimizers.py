"""Streams an optimizer's state straight to where it will stay."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise._base.wording import describe_shape
from oomwise._torch import tree
from oomwise.cures.checkpoints.contents import read_all
from oomwise.cures.checkpoints.stored import Store

_SHAPED_LIKE_THE_WEIGHT = ("exp_avg", "exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum")
# Each kind of optimizer has its own choice of these, whatever the version of torch.
_TELLING_OPTIONS = {"betas", "nesterov", "centered", "rho", "lr_decay", "etas", "beta2_decay", "amsgrad"}


def is_optimizer(target: object) -> bool:
    return hasattr(target, "param_groups") and hasattr(target, "state")


def is_optimizer_state(entry: object) -> bool:
    return isinstance(entry, Mapping) and "param_groups" in entry and isinstance(entry.get("state"), Mapping)


def holds_optimizer_state(entry: Any, depth: int = 0) -> bool:
    inner = tree.children(entry) if depth < 2 else None
    return is_optimizer_state(entry) or any(holds_optimizer_state(value, depth + 1) for _, value in inner or ())


def plan(store: Store, label: str, optimizer: Any, saved: Any) -> Callable[[], None]:
    """Checks the groups and shapes, and returns what does the loading."""
    way_out = "Nothing was changed: build the optimizer as it was when it was saved"
    if not is_optimizer_state(saved):
        raise OomwiseError(f"{label} is not an optimizer's state: pass the optimizer under its own key")
    if _sizes(saved["param_groups"]) != _sizes(optimizer.param_groups):
        raise OomwiseError(
            f"{label} has groups of {_sizes(saved['param_groups'])} parameters, "
            f"and the optimizer {_sizes(optimizer.param_groups)}. {way_out}"
        )
    options, own_options = (
        _TELLING_OPTIONS & groups[0].keys() for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if options and own_options and options.isdisjoint(own_options):
        raise OomwiseError(f"{label} is from another kind of optimizer than {type(optimizer).__name__}. {way_out}")
    for index, parameter in _parameters(optimizer, saved).items():
        for name, value in saved["state"].get(index, {}).items():
            if (
                name in _SHAPED_LIKE_THE_WEIGHT
                and _is_stock(optimizer)
                and getattr(value, "shape", parameter.shape) != parameter.shape
            ):
                found, expected = describe_shape(list(value.shape)), describe_shape(list(parameter.shape))
                raise OomwiseError(f"{label} has {name} of {found} for parameter {index} of {expected}. {way_out}")
    return lambda: optimizer.load_state_dict(place(store, optimizer, saved))


def place(store: Store, optimizer: Any, saved: Any) -> Any:
    """The state, on the devices and in the types that `load_state_dict` will keep without a copy."""
    if not is_optimizer_state(saved) or _sizes(saved["param_groups"]) != _sizes(optimizer.param_groups):
        return read_all(store, saved)
    parameters, is_stock = _parameters(optimizer, saved), _is_stock(optimizer)
    optimizer.state.clear()  # or the old state and the new would be there together

    def read(path: tree.Path, leaf: Any) -> Any:
        parameter = parameters.get(path[0])
        if parameter is None or path[-1] == "step" or not is_stock:
            return store.read(leaf)
        return store.read(leaf, parameter.device, parameter.dtype if parameter.is_floating_point() else None)

    rest = read_all(store, {key: value for key, value in saved.items() if key != "state"})
    return {**rest, "state": tree.transform(saved["state"], read)}


def _sizes(groups: Any) -> list[int]:
    return [len(group["params"]) for group in groups]


def _parameters(optimizer: Any, saved: Any) -> dict[Any, torch.Tensor]:
    pairs = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    return {index: one for old, new in pairs for index, one in zip(old["params"], new["params"], strict=True)}


def _is_stock(optimizer: Any) -> bool:
    """Accelerate's wrapper hands the state on as it is."""
    inner = optimizer.optimizer if type(optimizer).__module__.startswith("accelerate.") else optimizer
    return type(inner).load_state_dict is torch.optim.Optimizer.load_state_dict
