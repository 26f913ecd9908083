"""Decides what is on the device in a job that never says: its models, their optimizers, and what it loads."""

import sys
import threading
import weakref
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

from oomwise._base.code_origin import is_own_file
from oomwise._base.patching import Function, Patches
from oomwise.probe.user_frames import frames_outward
from oomwise.simulate.charging import Charging
from oomwise.simulate.ops import tensors_in


class _Loading(threading.local):
    stays_on_host = True


class Adoption:
    def __init__(self, mode: Charging) -> None:
        self._mode, self._ledger = mode, mode.ledger
        self._loading = _Loading()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def _is_due(self) -> bool:
        return not self._mode.has_named_cuda and torch.utils.data.get_worker_info() is None

    def follow_calls(self, patches: Patches) -> None:
        patches.wrap(torch.nn.Module, "__call__", self._call)
        patches.wrap(torch.serialization, "default_restore_location", self._restore)

    def follow_set_up(self, patches: Patches) -> None:
        """On a GPU the model is there before its optimizer is made or its weights are loaded."""
        patches.wrap(torch.nn.Module, "load_state_dict", self._load_weights)
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._change_optimizer)
        patches.wrap(torch.optim.Optimizer, "load_state_dict", self._change_optimizer)
        patches.wrap(torch.optim.Optimizer, "zero_grad", self._meet_optimizer)
        patches.wrap(torch.serialization, "load", self._load, torch)
        patches.wrap(torch.utils.data.TensorDataset, "__init__", self._make_dataset)

    def _adopt(self, tensors: Iterable[torch.Tensor | None]) -> None:
        for tensor in tensors:
            if tensor is not None and not self._ledger.holds(tensor):
                self._ledger.charge(tensor)

    def _adopt_model(self, module: torch.nn.Module) -> bool:
        """A module with no parameters may be a transform inside a dataset."""
        parameters = list(module.parameters())
        if parameters and self._is_due:
            self._adopt([*parameters, *module.buffers(), *(one.grad for one in parameters if one.is_leaf)])
        return bool(parameters)

    def _call(self, original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        where = self._mode.where
        if where.forward_depth or not self._is_due or not self._adopt_model(module):
            return original(module, *args, **kwargs)
        where.forward_depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            where.forward_depth -= 1

    def _load_weights(self, original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._adopt_model(module)
        return original(module, *args, **kwargs)

    def _change_optimizer(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        self._optimizers.discard(optimizer)
        self._meet_optimizer(lambda _: None, optimizer)
        return result

    def _meet_optimizer(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_due and optimizer not in self._optimizers:
            self._adopt(parameter for group in optimizer.param_groups for parameter in group["params"])
            states = (state.values() for state in optimizer.state.values() if isinstance(state, dict))
            self._adopt(tensor for state in states for tensor in tensors_in(state) if tensor.dim())
            self._optimizers.add(optimizer)
        return original(optimizer, *args, **kwargs)

    def _load(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._loading.stays_on_host = bool(kwargs.get("mmap")) or not self._is_due or _is_loading_data()
        return original(*args, **kwargs)

    def _restore(self, original: Function, storage: torch.UntypedStorage, location: str) -> Any:
        if location.startswith("cuda"):
            self._mode.has_named_cuda = True
        elif location != "cpu" or self._loading.stays_on_host:
            return original(storage, location)
        self._ledger.charge_storage(storage)
        return storage

    def _make_dataset(self, original: Function, dataset: object, *tensors: torch.Tensor) -> None:
        for tensor in tensors if self._is_due else ():
            self._ledger.release(tensor)
        original(dataset, *tensors)


def _is_loading_data() -> bool:
    """Whether the caller is a method of a dataset. Reading a frame's locals would change them, so go by its code."""
    frames = frames_outward(sys._getframe(1))
    codes = {frame.f_code for frame in frames if not is_own_file(frame.f_code.co_filename)}
    kinds: list[type] = [torch.utils.data.Dataset]
    for kind in kinds:
        kinds += kind.__subclasses__()
    methods = (member for kind in kinds for member in vars(kind).values() if isinstance(member, FunctionType))
    return any(code.co_name in ("__getitem__", "__next__") for code in codes) or any(
        method.__code__ in codes for method in methods
    )
