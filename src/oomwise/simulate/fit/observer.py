"""Follows a rehearsal's steps and phases, labels its tensors, and ends it after an evaluation and a save."""

import re
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomwise._base.patching import Function, Patches
from oomwise._torch import private_api
from oomwise.evidence.rehearsal import RehearsalPlan
from oomwise.probe import hooks, models
from oomwise.probe.steps import StepCounter, is_evaluation
from oomwise.probe.tensors import find_tensors
from oomwise.simulate.dispatch import DeviceMode
from oomwise.simulate.fit import values
from oomwise.simulate.fit.allocations import AllocationLog, BatchScaling
from oomwise.simulate.fit.anatomy import RehearsalAnatomy
from oomwise.simulate.fit.levers import LoopLevers
from oomwise.simulate.fit.loaders import LongestBatchLoaders

USUAL_STEPS = 3
# From the second on, each batch of a gradient accumulation needs the same memory.
MOST_ACCUMULATION_STEPS = 2

_LONGEST_S = 120.0
# The second step already has the optimizer's state, so a third is worth waiting for only if steps are quick.
_SLOW_STEPS_S = 5.0
_MOST_CALLS_WITHOUT_OPTIMIZER = 200
# How many times longer to wait for a rare optimizer: a GAN's generator may step once for several of its critic.
_PATIENCE = 4
# A loader's wrapper may have fetched ahead, so its loop can take a step after it has been ended.
_MOST_LATER_STEPS = 2
_MOST_VALUES = 256
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def _inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    return list(find_tensors([("", args), ("", kwargs)], _MOST_VALUES))


class TrainingObserver:
    """`shapes` is the shapes engine, which takes a script that never names `cuda` to mean it."""

    def __init__(
        self,
        log: AllocationLog,
        scaling: BatchScaling,
        plan: RehearsalPlan,
        end: Callable[[str], object],
        training_ended: Callable[[], object],
        shapes: DeviceMode | None = None,
    ) -> None:
        self._device, self._rehearsal, self._scaling, self._shapes = log, log.rehearsal, scaling, shapes
        self._plan, self._end, self._training_ended = plan, end, training_ended
        self._steps = StepCounter()
        self._anatomy = RehearsalAnatomy(log, self._steps)
        self.loaders = LongestBatchLoaders(log, lambda: self._backward_passes, plan.cuts_idle_loops)
        self.loaders.most_rows = plan.changes.batch_size
        self._levers = LoopLevers(plan.changes, log.rehearsal)
        # The rounds of steps, and the loops over loaders, that there had been when it had trained enough.
        self._enough_at: tuple[int, int] | None = None
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._trained_models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._updates: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._outer_modules: list[str | None] = []
        self._calls_without_growth = self._highest_bytes = self._backward_passes = 0
        self._began_s: float | None = None
        self._largest_input = (0, 0)
        self._has_trained = False
        self._rows_seen_second: int | None = None

    @property
    def has_trained_enough(self) -> bool:
        return self._enough_at is not None

    def install(self, patches: Patches) -> None:
        hooks.listen_to_modules(patches, self)
        for method in (self.call_started, self.call_ended, self._before_step, self._after_step):
            private_api.hide_from_dynamo(method.__code__, with_callees=True)
        patches.wrap(torch.UntypedStorage, "resize_", self._resize)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._make_optimizer)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        self.loaders.install(patches)
        self._levers.install(patches)

    def call_started(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Arguments:
        device = self._device
        if not self._outer_modules and device.moment.phase != "backward":
            if next(module.parameters(), None) is None:  # a loss or a transform
                return args, kwargs
            self._end_if_too_long()
            self.loaders.model_calls += 1
            args, kwargs = self._start_model(module, args, kwargs)
        if vars(module).get("batch_first") is False and args and getattr(args[0], "ndim", 0) == 3:
            self._rows_seen_second = args[0].shape[1]
            if self._rehearsal.input_shapes and torch.is_grad_enabled():
                self._choose_batch_size()
        if private_api.is_any_autocast_on():
            device.note_feature("autocast")
        if device.moment.phase == "forward":
            self._anatomy.moment_passed("forward")
        self._outer_modules.append(device.moment.module)
        device.enter(module=self._names.get(module, device.moment.module))
        return args, kwargs

    def call_ended(self, has_failed: bool) -> None:
        if self._outer_modules:
            self._device.enter(module=self._outer_modules.pop())
            # Checkpointing ends its second forward pass with an error of its own.
            if has_failed and self._device.moment.phase != "backward":
                self._device.note_feature("errors")

    def _end_if_too_long(self) -> None:
        """Ends the rehearsal of a script that takes no steps, such as inference, once its memory stops growing."""
        allocated_bytes = self._device.allocated_bytes()
        self._calls_without_growth += allocated_bytes <= self._highest_bytes
        self._highest_bytes = max(self._highest_bytes, allocated_bytes)
        self._began_s = self._began_s or time.monotonic()
        is_compiled = "torch.compile" in self._rehearsal.features and self._shapes is None
        if time.monotonic() - self._began_s > _LONGEST_S * (_PATIENCE if is_compiled else 1):
            self._end("time")
        if not self._updates and self._calls_without_growth > _MOST_CALLS_WITHOUT_OPTIMIZER:
            self._end("calls")

    def _start_model(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Arguments:
        is_trainable = any(parameter.requires_grad for parameter in model.parameters())
        evaluates = is_evaluation(model, _inputs(args, kwargs), is_trainable)
        self._device.enter(phase="evaluation" if evaluates else "forward")
        if evaluates and not model.training:
            self._device.note_feature("evaluation")
        if not self._models:  # those were made to initialise weights
            values.forget_libraries_guesses()
        if model not in self._models:
            self._describe(model)
        if model not in self._trained_models and not evaluates:
            self._trained_models.add(model)
            self._levers.model_started(model)
        self._anatomy.model_called(model)
        self._device.set_role([*model.parameters(), *model.buffers()], "parameters")
        if self._shapes and not self._shapes.job_uses_cuda:
            self._device.note_feature("adopted")
        elif all(parameter.device.type == "cpu" for parameter in model.parameters()):
            self._device.note_feature("host model")
        if self._shapes and (not self._shapes.job_uses_cuda or isinstance(model, torch.nn.DataParallel)):
            args, kwargs = tuple(map(self._upload, args)), {name: self._upload(value) for name, value in kwargs.items()}
        inputs = [tensor for _, tensor in _inputs(args, kwargs) if tensor.dim()]
        inputs.sort(key=lambda tensor: tensor.dim() == 1)  # that may be positions, which have no batch
        self._scaling.note_inputs(inputs)
        if torch.is_grad_enabled() and not self._has_trained:  # an earlier validation may have another batch size
            self._has_trained, self._largest_input = True, (0, 0)
        sets_batch_size = torch.is_grad_enabled() or not self._has_trained
        size = inputs[0].numel() if inputs else 0, sum(tensor.numel() for tensor in inputs)
        if inputs and sets_batch_size and size >= self._largest_input:
            self._largest_input, self._rehearsal.input_shapes = size, [list(tensor.shape) for tensor in inputs[:1]]
            self._choose_batch_size()
            if (
                args and type(args[0]) is list and args[0] and args[0][0] is inputs[0]
            ):  # as detection models take images
                self._rehearsal.batch_size = self.loaders.batch_size or len(args[0])
        return args, kwargs

    def _choose_batch_size(self) -> None:
        """Takes the loader's, or else the input's first size, unless a layer has shown that the sequence is first."""
        shape = self._rehearsal.input_shapes[0]
        is_sequence_first = shape[1:2] == [self._rows_seen_second]
        self._rehearsal.batch_size = self.loaders.batch_size or shape[is_sequence_first]

    def _upload(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or self._shapes is None or self._shapes.device.holds(value):
            return value
        copy = value.clone()
        self._shapes.device.place(copy)
        return copy

    def _describe(self, model: torch.nn.Module) -> None:
        self._models.add(model)
        for name, module in model.named_modules():
            self._names.setdefault(module, f"{_LAYER_NUMBER.sub('*', name)} {type(module).__name__}".strip())
        for parameter in model.parameters():
            self._scaling.note_weight(parameter)
        if any(type(one).__name__.endswith("4bit") for one in model.modules()):  # as bitsandbytes names them
            self._device.note_feature("4-bit weights")
        if models.is_low_precision(model):
            self._device.note_feature("low precision")
        if any(getattr(one, "track_running_stats", False) and one.training for one in model.modules()):
            self._device.note_feature("batch statistics")
        if models.is_checkpointed(model):
            self._device.note_feature("checkpointing")
        self._rehearsal.can_checkpoint |= models.can_checkpoint(model)

    def _resize(self, original: Function, storage: torch.UntypedStorage, size_bytes: int) -> torch.UntypedStorage:
        """This is how FSDP makes room for the weights that it gathers."""
        original(storage, size_bytes)
        self._device.set_storage_role(storage, "parameters")
        return storage

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        outer = self._device.moment.phase
        self._device.enter(phase="backward")
        if outer != "backward":
            self._anatomy.moment_passed("backward")
        try:
            return original(*args, **kwargs)
        finally:
            if outer != "backward":
                self._backward_passes += 1
                self._steps.backward_ended(has_optimizer=bool(self._updates))
                self._device.enter(phase=self._steps.phase_after_backward)
                leaves = (one for model in self._models for one in model.parameters() if one.is_leaf)
                self._device.set_role((parameter.grad for parameter in leaves), "gradients")

    def _make_optimizer(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._updates.setdefault(optimizer, 0)
        self._anatomy.optimizer_made(optimizer)
        return original(optimizer, *args, **kwargs)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        self._steps.optimizer_started(optimizer)
        self._levers.optimizer_started(optimizer)
        if self.loaders.training_loops():
            self._levers.loader_trained()
            if not self._rehearsal.framework and self._steps.backward_passes and not self.has_trained_enough:
                batches, self.loaders.batches_drawn = self.loaders.batches_drawn, 0
                self._rehearsal.accumulation = max(1, min(batches, self._steps.backward_passes))
        self._device.enter(phase="optimizer")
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
        rehearsal.steps = self._steps.count
        device.enter(phase="other", step=rehearsal.steps + 1)
        is_8_bit = getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8  # as bitsandbytes says it
        rehearsal.optimizer = type(optimizer).__name__ + "8bit" * is_8_bit
        updates[optimizer] = updates.get(optimizer, 0) + 1
        if updates[optimizer] > len(rehearsal.floors):  # one for each round of all the optimizers, so that they compare
            rehearsal.floors.append(device.requested_bytes())
        if self._enough_at is None:
            self._end_training_if_enough()
        elif (
            len(rehearsal.floors) >= self._enough_at[0] + _MOST_LATER_STEPS or self.loaders.starts > self._enough_at[1]
        ):
            self._end("steps")

    def _end_training_if_enough(self) -> None:
        """Ends the epoch, so that the script goes on to what it does between epochs."""
        rounds = len(self._rehearsal.floors)
        is_slow = time.monotonic() - (self._began_s or time.monotonic()) > _SLOW_STEPS_S
        wanted = self._plan.steps or (2 if is_slow else USUAL_STEPS)
        have_all_stepped = min(self._updates.values()) >= min(2, wanted)
        if rounds >= (wanted if have_all_stepped else _PATIENCE * wanted):
            self._enough_at = rounds, self.loaders.starts
            self._training_ended()
            if self._plan.resume_from or not (self._rehearsal.framework or self.loaders.end_epoch()):
                self._end("steps")
