"""Puts models, optimizer state and loaded tensors on the simulated GPU, for a job that never names `cuda`."""

import sys
import threading
import weakref
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

from oomwise._base.code_origin import is_own_file
from oomwise._base.patching import Function, Patches
from oomwise.probe import hooks
from oomwise.probe.tensors import storages
from oomwise.probe.user_frames import frames_outward
from oomwise.simulate.dispatch import DeviceMode
from oomwise.simulate.ops import tensors_in


class _Loading(threading.local):
    stays_on_host = True


class ImplicitPlacement:
    def __init__(self, mode: DeviceMode) -> None:
        self._mode, self._device = mode, mode.device
        self._loading = _Loading()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def _is_active(self) -> bool:
        return not self._mode.job_uses_cuda and torch.utils.data.get_worker_info() is None

    def place_called_models(self, patches: Patches) -> None:
        hooks.listen_to_modules(patches, self)
        patches.wrap(torch.serialization, "default_restore_location", self._restore)

    def place_during_setup(self, patches: Patches) -> None:
        """Places a model when it gets an optimizer or loads weights, by when it would be on a real GPU."""
        patches.wrap(torch.nn.Module, "load_state_dict", self._load_weights)
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._change_optimizer)
        patches.wrap(torch.optim.Optimizer, "load_state_dict", self._change_optimizer)
        patches.wrap(torch.optim.Optimizer, "zero_grad", self._zero_grad)
        patches.wrap(torch.serialization, "load", self._load, torch)
        patches.wrap(torch.utils.data.TensorDataset, "__init__", self._make_dataset)

    def _place(self, tensors: Iterable[torch.Tensor | None]) -> None:
        for tensor in tensors:
            if tensor is not None and not self._device.holds(tensor):
                self._device.place(tensor)

    def _place_model(self, module: torch.nn.Module) -> bool:
        """Places a module and returns True, unless it has no parameters: then it may be a dataset's transform."""
        parameters = list(module.parameters())
        if parameters and self._is_active:
            self._place([*parameters, *module.buffers(), *(one.grad for one in parameters if one.is_leaf)])
        return bool(parameters)

    def call_started(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Arguments:
        thread = self._mode.thread
        if thread.forward_depth or (self._is_active and self._place_model(module)):
            thread.forward_depth += 1
        return args, kwargs

    def call_ended(self, has_failed: bool) -> None:
        if self._mode.thread.forward_depth:
            self._mode.thread.forward_depth -= 1

    def _load_weights(self, original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._place_model(module)
        return original(module, *args, **kwargs)

    def _change_optimizer(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        self._place_optimizer(optimizer)
        return result

    def _zero_grad(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if optimizer not in self._optimizers:  # it was made before the simulation began
            self._place_optimizer(optimizer)
        return original(optimizer, *args, **kwargs)

    def _place_optimizer(self, optimizer: Any) -> None:
        if self._is_active:
            self._place(parameter for group in optimizer.param_groups for parameter in group["params"])
            states = (state.values() for state in optimizer.state.values() if isinstance(state, dict))
            self._place(tensor for state in states for tensor in tensors_in(state) if tensor.dim())
            self._optimizers.add(optimizer)

    def _load(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._loading.stays_on_host = bool(kwargs.get("mmap")) or not self._is_active or _is_loading_data()
        return original(*args, **kwargs)

    def _restore(self, original: Function, storage: torch.UntypedStorage, location: str) -> Any:
        if location.startswith("cuda"):
            self._mode.job_uses_cuda = True
        elif location != "cpu" or self._loading.stays_on_host:
            return original(storage, location)
        self._device.place_storage(storage)
        return storage

    def _make_dataset(self, original: Function, dataset: object, *tensors: torch.Tensor) -> None:
        for tensor in tensors if self._is_active else ():
            if self._mode.moved_data.isdisjoint(storages(tensor)):
                self._device.release(tensor)
        original(dataset, *tensors)


def _is_loading_data() -> bool:
    """Returns whether a dataset's method is on the stack. It goes by code, as reading locals would change them."""
    frames = frames_outward(sys._getframe(1))
    codes = {frame.f_code for frame in frames if not is_own_file(frame.f_code.co_filename)}
    kinds: list[type] = [torch.utils.data.Dataset]
    for kind in kinds:
        kinds += kind.__subclasses__()
    methods = (member for kind in kinds for member in vars(kind).values() if isinstance(member, FunctionType))
    return any(code.co_name in ("__getitem__", "__next__") for code in codes) or any(
        method.__code__ in codes for method in methods
    )
