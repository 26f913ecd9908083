"""Follows a rehearsal's steps and phases, labels its tensors, and ends it once every optimizer has stepped enough."""

import re
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomwise._base.patching import Function, Patches
from oomwise._torch import private_api
from oomwise.probe import hooks, models
from oomwise.probe.steps import StepCounter, is_evaluation
from oomwise.probe.tensors import find_tensors
from oomwise.simulate.fit.anatomy import RehearsalAnatomy
from oomwise.simulate.fit.loaders import LongestBatchLoaders
from oomwise.simulate.fit.shapes import ShapeOnlyMode

_LONGEST_S = 120.0
# The second step already has the optimizer's state, so a third is worth waiting for only if steps are quick.
_SLOW_STEPS_S = 5.0
_MOST_CALLS_WITHOUT_OPTIMIZER = 200
# How many times longer to wait for a rare optimizer: a GAN's generator may step once for several of its critic.
_PATIENCE = 4
_MOST_VALUES = 256
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def _inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    return list(find_tensors([("", args), ("", kwargs)], _MOST_VALUES))


class TrainingObserver:
    def __init__(self, mode: ShapeOnlyMode, steps: int | None, end: Callable[[str], object]) -> None:
        self._device, self._rehearsal, self._mode, self._end = mode.device, mode.device.rehearsal, mode, end
        self._steps, self._wanted_steps = StepCounter(), steps
        self._anatomy = RehearsalAnatomy(mode.device, self._steps)
        self._loaders = LongestBatchLoaders(mode.device, lambda: self._backward_passes)
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._updates: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._outer_modules: list[str | None] = []
        self._calls_without_growth = self._highest_bytes = self._backward_passes = 0
        self._began_s: float | None = None
        self._largest_input = 0
        self._has_trained = False

    def install(self, patches: Patches) -> None:
        hooks.listen_to_modules(patches, self)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._make_optimizer)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        self._loaders.install(patches)

    def call_started(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Arguments:
        device = self._device
        if not self._outer_modules and device.phase != "backward":
            if next(module.parameters(), None) is None:  # a loss or a transform
                return args, kwargs
            self._end_if_too_long()
            args, kwargs = self._start_model(module, args, kwargs)
        if private_api.is_any_autocast_on():
            device.note_feature("autocast")
        if device.phase == "forward":
            self._anatomy.moment_passed("forward")
        self._outer_modules.append(device.module)
        device.module = self._names.get(module, device.module)
        return args, kwargs

    def call_ended(self, has_failed: bool) -> None:
        if self._outer_modules:
            self._device.module = self._outer_modules.pop()
            if has_failed:
                self._device.note_feature("errors")

    def _end_if_too_long(self) -> None:
        """Ends the rehearsal of a script that takes no steps, such as inference, once its memory stops growing."""
        allocated_bytes = self._device.allocated_bytes()
        self._calls_without_growth += allocated_bytes <= self._highest_bytes
        self._highest_bytes = max(self._highest_bytes, allocated_bytes)
        self._began_s = self._began_s or time.monotonic()
        if time.monotonic() - self._began_s > _LONGEST_S:
            self._end("time")
        if not self._updates and self._calls_without_growth > _MOST_CALLS_WITHOUT_OPTIMIZER:
            self._end("calls")

    def _start_model(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Arguments:
        is_trainable = any(parameter.requires_grad for parameter in model.parameters())
        self._device.phase = "evaluation" if is_evaluation(model, _inputs(args, kwargs), is_trainable) else "forward"
        if model not in self._models:
            self._describe(model)
        self._anatomy.model_called(model)
        self._device.set_role([*model.parameters(), *model.buffers()], "parameters")
        if self._mode.job_uses_cuda and not any(map(self._device.holds, model.parameters())):
            self._device.note_feature("host model")
        if not self._mode.job_uses_cuda:
            self._device.note_feature("adopted")
        if not self._mode.job_uses_cuda or isinstance(model, torch.nn.DataParallel):
            args, kwargs = tuple(map(self._upload, args)), {name: self._upload(value) for name, value in kwargs.items()}
        inputs = [tensor for _, tensor in _inputs(args, kwargs) if tensor.dim()]
        self._mode.scaling.note_inputs(inputs)
        if torch.is_grad_enabled() and not self._has_trained:  # an earlier validation may have another batch size
            self._has_trained, self._largest_input = True, 0
        sets_batch_size = torch.is_grad_enabled() or not self._has_trained
        if inputs and sets_batch_size and (size := sum(tensor.numel() for tensor in inputs)) >= self._largest_input:
            self._largest_input, self._rehearsal.input_shapes = size, [list(tensor.shape) for tensor in inputs[:1]]
            self._rehearsal.batch_size = self._loaders.batch_size or len(inputs[0])
        return args, kwargs

    def _upload(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or self._device.holds(value):
            return value
        copy = value.clone()
        self._device.place(copy)
        return copy

    def _describe(self, model: torch.nn.Module) -> None:
        self._models.add(model)
        for name, module in model.named_modules():
            self._names.setdefault(module, f"{_LAYER_NUMBER.sub('*', name)} {type(module).__name__}".strip())
        for parameter in model.parameters():
            self._mode.scaling.note_weight(parameter)
        if models.is_low_precision(model):
            self._device.note_feature("low precision")
        if models.is_checkpointed(model):
            self._device.note_feature("checkpointing")
        self._rehearsal.can_checkpoint |= models.can_checkpoint(model)

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        outer, self._device.phase = self._device.phase, "backward"
        if outer != "backward":
            self._anatomy.moment_passed("backward")
        try:
            return original(*args, **kwargs)
        finally:
            if outer != "backward":
                self._backward_passes += 1
                self._steps.backward_ended(has_optimizer=bool(self._updates))
                self._device.phase = self._steps.phase_after_backward
                leaves = (one for model in self._models for one in model.parameters() if one.is_leaf)
                self._device.set_role((parameter.grad for parameter in leaves), "gradients")

    def _make_optimizer(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._updates.setdefault(optimizer, 0)
        self._anatomy.optimizer_made(optimizer)
        return original(optimizer, *args, **kwargs)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        self._steps.optimizer_started(optimizer)
        self._device.phase = "optimizer"
        trainable = [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad]
        idle_bytes = sum(parameter.nbytes for parameter in trainable if parameter.grad is None)
        if self._backward_passes and idle_bytes > sum(parameter.nbytes for parameter in trainable) / 2:
            self._device.note_feature("idle weights")

    def _after_step(self, optimizer: Any, *_: object) -> None:
        device, rehearsal, updates = self._device, self._rehearsal, self._updates
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        device.set_role(parameters, "parameters")
        device.set_role((parameter.grad for parameter in parameters), "gradients")
        for state in optimizer.state.values():
            device.set_role((tensor for _, tensor in find_tensors([("", state)], _MOST_VALUES)), "optimizer state")
        self._steps.optimizer_ended(optimizer)
        device.phase, rehearsal.steps = "other", self._steps.count
        is_8_bit = getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8  # as bitsandbytes says it
        rehearsal.optimizer = type(optimizer).__name__ + "8bit" * is_8_bit
        updates[optimizer] = updates.get(optimizer, 0) + 1
        if updates[optimizer] > len(rehearsal.floors):  # one for each round of all the optimizers, so that they compare
            rehearsal.floors.append(device.allocated_bytes())
        is_slow = time.monotonic() - (self._began_s or time.monotonic()) > _SLOW_STEPS_S
        wanted = self._wanted_steps or (2 if is_slow else 3)
        have_all_stepped = min(updates.values()) >= min(2, wanted)
        if len(rehearsal.floors) >= (wanted if have_all_stepped else _PATIENCE * wanted):
            self._end("steps")
