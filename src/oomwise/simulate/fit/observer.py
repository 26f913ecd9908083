"""Follows a rehearsal's phases, modules and steps, says what each tensor is for, and ends it after enough of them."""

import re
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomwise._base.patching import Function, Patches
from oomwise._torch import private_api
from oomwise.probe import models
from oomwise.probe.tensors import find_tensors
from oomwise.simulate.fit.ledger import RehearsalLedger
from oomwise.simulate.fit.loaders import Loaders
from oomwise.simulate.fit.shapes import ShapeOnly

_LONGEST_S = 120.0
# The second step already has all that the first lacks, so a third is only worth having where it is quick.
_SLOW_STEPS_S = 5.0
_MOST_CALLS_WITHOUT_OPTIMIZER = 200
# A GAN's generator may step once for several steps of its critic.
_PATIENCE = 4
_MOST_INPUT_VALUES = 256
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Observer:
    def __init__(
        self, ledger: RehearsalLedger, mode: ShapeOnly, steps: int | None, end: Callable[[str], object]
    ) -> None:
        self._ledger, self._rehearsal, self._mode, self._steps, self._end = ledger, ledger.rehearsal, mode, steps, end
        self.loaders = Loaders(ledger, lambda: self._backward_passes)
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._step_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._depth = self._calls = self._level = self._backward_passes = 0
        self._began_s: float | None = None
        self._largest_input = 0
        self._has_trained = False

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.nn.Module, "__call__", self._call)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._make_optimizer)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        self.loaders.install(patches)

    def _label(self, tensors: Iterable[Any], role: str) -> None:
        for tensor in tensors:
            if tensor is not None and (entry := self._ledger.charge_of(tensor)) is not None:
                entry.request.role, entry.request.module, entry.request.is_per_sample = role, None, False

    def _call(self, original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        ledger = self._ledger
        if not self._depth and ledger.phase != "backward":
            if next(module.parameters(), None) is None:  # a loss or a transform
                return original(module, *args, **kwargs)
            args, kwargs = self._start_model(module, args, kwargs)
        if private_api.is_any_autocast_on():
            ledger.note_feature("autocast")
        outer, ledger.module = ledger.module, self._names.get(module, ledger.module)
        self._depth += 1
        try:
            return original(module, *args, **kwargs)
        except Exception:
            ledger.note_feature("errors")
            raise
        finally:
            ledger.module = outer
            self._depth -= 1

    def _start_model(self, model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        level, self._level = self._level, max(self._level, self._ledger.allocated_bytes())
        self._calls += self._level == level  # while memory grows, the peak is yet to come
        self._began_s = self._began_s or time.monotonic()
        if time.monotonic() - self._began_s > _LONGEST_S:
            self._end("time")
        if not self._step_counts and self._calls > _MOST_CALLS_WITHOUT_OPTIMIZER:
            self._end("calls")
        self._ledger.phase = "forward" if torch.is_grad_enabled() else "evaluation"
        if model not in self._models:
            self._meet(model)
        self._label([*model.parameters(), *model.buffers()], "parameters")
        if self._mode.has_named_cuda and not any(map(self._ledger.holds, model.parameters())):
            self._ledger.note_feature("host model")
        if not self._mode.has_named_cuda:
            self._ledger.note_feature("adopted")
        if not self._mode.has_named_cuda or isinstance(model, torch.nn.DataParallel):
            args, kwargs = tuple(map(self._upload, args)), {name: self._upload(value) for name, value in kwargs.items()}
        inputs = [tensor for _, tensor in find_tensors([("", args), ("", kwargs)], _MOST_INPUT_VALUES) if tensor.dim()]
        self._mode.samples.note_inputs(inputs)
        if torch.is_grad_enabled() and not self._has_trained:  # a validation before it has another batch size
            self._has_trained, self._largest_input = True, 0
        is_leading = torch.is_grad_enabled() or not self._has_trained
        if inputs and is_leading and (size := sum(tensor.numel() for tensor in inputs)) >= self._largest_input:
            self._largest_input, self._rehearsal.input_shapes = size, [list(tensor.shape) for tensor in inputs[:1]]
            self._rehearsal.batch_size = self.loaders.batch_size or len(inputs[0])
        return args, kwargs

    def _upload(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or self._ledger.holds(value):
            return value
        copy = value.clone()
        self._ledger.charge(copy)
        return copy

    def _meet(self, model: torch.nn.Module) -> None:
        self._models.add(model)
        for name, module in model.named_modules():
            self._names.setdefault(module, f"{_INDEX.sub('*', name)} {type(module).__name__}".strip())
        for parameter in model.parameters():
            self._mode.samples.note_weight(parameter)
        if models.is_low_precision(model):
            self._ledger.note_feature("low precision")
        if models.is_checkpointed(model):
            self._ledger.note_feature("checkpointing")

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        outer, self._ledger.phase = self._ledger.phase, "backward"
        try:
            return original(*args, **kwargs)
        finally:
            if outer != "backward":
                self._backward_passes += 1
                self._ledger.phase = "other"
                leaves = (one for model in self._models for one in model.parameters() if one.is_leaf)
                self._label((parameter.grad for parameter in leaves), "gradients")

    def _make_optimizer(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step_counts.setdefault(optimizer, 0)
        return original(optimizer, *args, **kwargs)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        self._ledger.phase = "optimizer"
        trainable = [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad]
        idle_bytes = sum(parameter.nbytes for parameter in trainable if parameter.grad is None)
        if self._backward_passes and idle_bytes > sum(parameter.nbytes for parameter in trainable) / 2:
            self._ledger.note_feature("idle weights")

    def _after_step(self, optimizer: Any, *_: object) -> None:
        ledger, rehearsal, counts = self._ledger, self._rehearsal, self._step_counts
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._label(parameters, "parameters")
        self._label((parameter.grad for parameter in parameters), "gradients")
        for state in optimizer.state.values():
            self._label((tensor for _, tensor in find_tensors([("", state)], _MOST_INPUT_VALUES)), "optimizer state")
        ledger.phase, counts[optimizer] = "other", counts.get(optimizer, 0) + 1
        is_8_bit = getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8
        rehearsal.optimizer = type(optimizer).__name__ + "8bit" * is_8_bit
        if counts[optimizer] > rehearsal.steps:
            rehearsal.steps = counts[optimizer]
            rehearsal.floors.append(ledger.allocated_bytes())
        is_slow = time.monotonic() - (self._began_s or time.monotonic()) > _SLOW_STEPS_S
        wanted = self._steps or (2 if is_slow else 3)
        if rehearsal.steps >= (wanted if min(counts.values()) >= min(2, wanted) else _PATIENCE * wanted):
            self._end("steps")
